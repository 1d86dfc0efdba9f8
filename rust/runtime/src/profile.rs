//! Records the times of every task in the process.

use std::sync::{Arc, Mutex};

use ar_core::device::{Profiler, TaskTimes};
use ar_core::sync::lock;
use ar_core::{PerProcess, Result, ensure};

use crate::Plan;

/// About 200 MB of records.
const MAX_RECORDS: usize = 1 << 20;

pub struct Record {
    pub plan: Arc<Plan>,
    pub device: Arc<str>,
    /// The runner's execute count.
    pub run: u64,
    pub times: TaskTimes,
}

type Records = Arc<Mutex<Vec<Record>>>;

static ACTIVE: PerProcess<Mutex<Option<Records>>> = PerProcess::new();

/// While this lives, every launch in the process is profiled.
pub struct Profile(Records);

impl Profile {
    pub fn start() -> Result<Self> {
        let mut active = lock(ACTIVE.get());
        ensure!(active.is_none(), "a profile is already in progress");
        Ok(Self(active.insert(Records::default()).clone()))
    }

    /// Waits for the profiled runs.
    pub fn finish(self) -> Result<Vec<Record>> {
        let records = self.0.clone();
        drop(self);
        crate::drain();
        let records = std::mem::take(&mut *lock(&records));
        ensure!(
            records.len() < MAX_RECORDS,
            "a profile holds fewer than {MAX_RECORDS} tasks; profile fewer runs"
        );
        Ok(records)
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        *lock(ACTIVE.get()) = None;
    }
}

struct RunProfiler {
    records: Records,
    plan: Arc<Plan>,
    device: Arc<str>,
    run: u64,
}

impl Profiler for RunProfiler {
    fn record(&self, times: TaskTimes) {
        let mut records = lock(&self.records);
        let block_dim = self.plan.launch_of(times.task).map(|launch| launch.block_dim);
        let times = TaskTimes { block_dim: block_dim.or(times.block_dim), ..times };
        if records.len() < MAX_RECORDS {
            records.push(Record {
                plan: self.plan.clone(),
                device: self.device.clone(),
                run: self.run,
                times,
            });
        }
    }
}

pub(crate) fn is_active() -> bool {
    lock(ACTIVE.get()).is_some()
}

pub(crate) fn profiler_for(plan: &Arc<Plan>, device: &str, run: u64) -> Option<Box<dyn Profiler>> {
    let records = lock(ACTIVE.get()).clone()?;
    Some(Box::new(RunProfiler { records, plan: plan.clone(), device: device.into(), run }))
}
