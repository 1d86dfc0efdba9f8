//! Records the times of every task in the process.

use std::sync::{Arc, Mutex};

use ar_core::device::{Profiler, TaskTimes};
use ar_core::sync::lock;
use ar_core::{Result, ensure};
use ar_runtime::Plan;
use ar_runtime::subscribers::{Registration, RunSubscriber, Start, Subscriber};

/// About 200 MB of records.
const MAX_RECORDS: usize = 1 << 20;

pub struct TaskRecord {
    pub plan: Arc<Plan>,
    pub device: Arc<str>,
    /// The runner's execute count.
    pub run: u64,
    pub times: TaskTimes,
}

#[derive(Default)]
struct Records(Mutex<Vec<TaskRecord>>);

/// While this lives, every launch in the process is profiled.
pub struct Profile(Arc<Records>, Registration);

impl Profile {
    pub fn start() -> Result<Self> {
        let records = Arc::new(Records::default());
        let (registration, ()) =
            Registration::new("a profile", String::new(), || Ok((records.clone(), ())))?;
        Ok(Self(records, registration))
    }

    /// Waits for the profiled runs.
    pub fn finish(self) -> Result<Vec<TaskRecord>> {
        let Self(records, registration) = self;
        drop(registration);
        ar_runtime::drain();
        let records = std::mem::take(&mut *lock(&records.0));
        ensure!(
            records.len() < MAX_RECORDS,
            "a profile holds fewer than {MAX_RECORDS} tasks; profile fewer runs"
        );
        Ok(records)
    }
}

#[derive(Clone)]
struct ProfiledRun {
    records: Arc<Records>,
    /// That of the segment.
    plan: Arc<Plan>,
    device: Arc<str>,
    run: u64,
}

impl Subscriber for Records {
    fn begin(self: Arc<Self>, start: &Start) -> Result<Option<Box<dyn RunSubscriber>>> {
        let (plan, device, run) = (start.plan.clone(), start.device_name.into(), start.number);
        Ok(Some(Box::new(ProfiledRun { records: self, plan, device, run })))
    }
}

impl RunSubscriber for ProfiledRun {
    fn profiler(&self, plan: &Arc<Plan>) -> Option<Box<dyn Profiler>> {
        Some(Box::new(Self { plan: plan.clone(), ..self.clone() }))
    }
}

impl Profiler for ProfiledRun {
    fn record(&self, times: TaskTimes) {
        let mut records = lock(&self.records.0);
        let block_dim = self.plan.launch_of(times.task).map(|launch| launch.block_dim);
        let times = TaskTimes { block_dim: block_dim.or(times.block_dim), ..times };
        if records.len() < MAX_RECORDS {
            let (plan, device) = (self.plan.clone(), self.device.clone());
            records.push(TaskRecord { plan, device, run: self.run, times });
        }
    }
}
