//! The dumps and watches that are in progress in the process, and their observers of each run.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ar_core::device::{Observer, Side, Tap};
use ar_core::sync::lock;
use ar_core::{Error, PerProcess, ProcessId, Result, bail};

use crate::{Plan, Runner};

/// A run that is about to be launched.
#[derive(Clone, Copy)]
pub(crate) struct Start<'a> {
    pub plan: &'a Arc<Plan>,
    pub device: u32,
    /// How many runs its runner has had.
    pub number: u64,
}

pub(crate) trait Watcher: Send + Sync {
    /// `None` if the run is of no interest.
    fn begin(self: Arc<Self>, start: &Start) -> Result<Option<Box<dyn RunWatcher>>>;
}

pub(crate) trait RunWatcher {
    /// The observer of one segment.
    fn observer(&self, plan: &Arc<Plan>) -> Result<Box<dyn Observer>>;
}

struct Registered {
    kind: &'static str,
    root: PathBuf,
    watcher: Arc<dyn Watcher>,
}

static ACTIVE: PerProcess<Mutex<Vec<Registered>>> = PerProcess::new();

pub(crate) fn is_active() -> bool {
    !lock(ACTIVE.get()).is_empty()
}

/// While this lives, its watcher is told of every launch in the process.
pub(crate) struct Registration(&'static str, ProcessId);

impl Registration {
    /// There is one of each `kind`, such as `a dump`, at a time.
    pub fn new<T>(
        kind: &'static str,
        root: &Path,
        make: impl FnOnce() -> Result<(Arc<dyn Watcher>, T)>,
    ) -> Result<(Self, T)> {
        let mut active = lock(ACTIVE.get());
        if let Some(other) = active.iter().find(|other| other.kind == kind) {
            bail!("{kind} into {} is already in progress", other.root.display());
        }
        let (watcher, rest) = make()?;
        active.push(Registered { kind, root: root.to_owned(), watcher });
        Ok((Self(kind, ProcessId::current()), rest))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.1 == ProcessId::current() {
            lock(ACTIVE.get()).retain(|other| other.kind != self.0);
        }
    }
}

/// One run's place in whatever was in progress when it began.
pub(crate) struct Observation(Vec<Box<dyn RunWatcher>>);

impl Observation {
    pub fn begin(runner: &Runner, plan: &Arc<Plan>, number: u64) -> Result<Self> {
        let watchers: Vec<_> = match runner.is_internal() {
            true => Vec::new(),
            false => lock(ACTIVE.get()).iter().map(|active| active.watcher.clone()).collect(),
        };
        let start = Start { plan, device: runner.device().ordinal(), number };
        let begun = watchers.into_iter().filter_map(|watcher| watcher.begin(&start).transpose());
        begun.collect::<Result<_>>().map(Self)
    }

    pub fn observer(&self, plan: &Arc<Plan>) -> Result<Option<Box<dyn Observer>>> {
        let mut all = self.0.iter().map(|run| run.observer(plan)).collect::<Result<Vec<_>>>()?;
        Ok(if all.len() > 1 { Some(Box::new(Several(all))) } else { all.pop() })
    }
}

struct Several(Vec<Box<dyn Observer>>);

impl Observer for Several {
    fn observe(&self, task: usize, side: Side, tap: &dyn Tap) {
        self.0.iter().for_each(|observer| observer.observe(task, side, tap));
    }

    fn end(&self, failure: Option<&Error>, at_fault: Option<&dyn Tap>) -> Result<()> {
        let mut first = Ok(());
        for observer in &self.0 {
            first = first.and(observer.end(failure, at_fault));
        }
        first
    }
}
