//! Dumps every run in the process as an msprobe tree, or as GE's files.
//!
//! Streams only copy tensors into a bounded staging pool. Background threads write the files.

mod budget;
mod observer;
mod operator_file;
mod ports;
mod schedule;
mod selection;
mod session;
mod step;
mod tensor_file;
mod writers;

pub(crate) use schedule::Schedule;
pub use selection::{Content, Selection};

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use ar_core::device::{Device, Observer};
use ar_core::sync::lock;
use ar_core::{PerProcess, ProcessId, Result, bail};

use crate::Plan;
use observer::DumpObserver;
use session::Session;
use step::Step;
use writers::Writers;

type Active = Option<(Arc<Session>, Writers)>;

static ACTIVE: PerProcess<Mutex<Active>> = PerProcess::new();

pub(crate) fn is_active() -> bool {
    lock(ACTIVE.get()).is_some()
}

/// While this lives, every launch in the process is dumped.
pub struct Dump {
    session: Arc<Session>,
    threads: Vec<JoinHandle<()>>,
    process: ProcessId,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub runs: u64,
    pub tensors: u64,
    /// Tensor data written, not counting hard links.
    pub bytes: u64,
    pub peak_staging_bytes: usize,
}

pub struct Options {
    pub selection: Selection,
    pub staging_bytes: usize,
    /// The most tensor data to write.
    pub max_bytes: u64,
    /// The free space to leave, if not the default.
    pub reserve_bytes: Option<u64>,
}

impl Dump {
    pub fn start(root: &Path, options: Options) -> Result<Self> {
        let mut active = lock(ACTIVE.get());
        if let Some((session, _)) = &*active {
            bail!("a dump into {} is already in progress", session.root().display());
        }
        let session = Arc::new(Session::new(root, options)?);
        let (writers, threads) = Writers::start(&session)?;
        *active = Some((session.clone(), writers));
        Ok(Self { session, threads, process: ProcessId::current() })
    }

    /// Waits for the dumped runs and their files, and reports the first failure to write.
    /// `cut_by` is what ended the program's work early, which leaves the dump marked as incomplete.
    pub fn finish(mut self, cut_by: Option<&str>) -> Result<Summary> {
        self.stop();
        if self.process == ProcessId::current() {
            self.session.end(cut_by)?;
        }
        Ok(self.session.summary())
    }

    fn stop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if threads.is_empty() || self.process != ProcessId::current() {
            // A forked child has the handles but not the threads.
            return std::mem::forget(threads);
        }
        // The writers end once the runs in flight have let go of their queue too.
        *lock(ACTIVE.get()) = None;
        for thread in threads {
            self.session.record(thread.join().map_err(|_| writers::panicked()));
        }
        self.session.release_weights();
    }
}

impl Drop for Dump {
    fn drop(&mut self) {
        self.stop();
    }
}

/// One run's place in the dump that was in progress when it began.
pub(crate) struct RunDump {
    // Dropped before `writers`, so the index is written by the time that the writers end.
    step: Arc<Step>,
    writers: Writers,
}

impl RunDump {
    /// Fails if the dump has.
    pub fn begin(plan: &Plan, device: &dyn Device) -> Result<Option<Self>> {
        let Some((session, writers)) = lock(ACTIVE.get()).clone() else { return Ok(None) };
        session.check()?;
        let Some(run) = session.count_run(plan.runner_id, device.ordinal()) else {
            return Ok(None);
        };
        let schedule = Schedule::of(plan, &session.selection);
        session.add_offer(&schedule.offer);
        if schedule.entry_count == 0 && !session.selection.takes_all() {
            return Ok(None);
        }
        let step = session.begin_step(run, device.ordinal(), &schedule);
        let step = step.inspect_err(|error| session.record(Err(error.clone())))?;
        Ok(Some(Self { step: Arc::new(step), writers }))
    }

    /// The observer of one segment.
    pub fn observer(&self, plan: &Plan) -> Result<Box<dyn Observer>> {
        let schedule = Schedule::of(plan, &self.step.session.selection);
        // Only the last segment knows every operator's parameters.
        if plan.is_last() && !schedule.selection.as_ge {
            self.step.session.record(self.step.add_topology(&schedule));
        }
        self.step.session.check()?;
        Ok(Box::new(DumpObserver {
            step: self.step.clone(),
            schedule,
            writers: self.writers.clone(),
        }))
    }
}
