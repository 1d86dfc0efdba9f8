//! The dumps, watches and profiles that are in progress in the process, and their observers of each run.

use std::sync::{Arc, Mutex};

use ar_core::device::{Observer, Profiler, Side, Tap};
use ar_core::sync::lock;
use ar_core::{Error, PerProcess, ProcessId, Result, bail};

use crate::Plan;

/// A run that is about to be launched.
#[derive(Clone, Copy)]
pub struct Start<'a> {
    pub plan: &'a Arc<Plan>,
    pub device: u32,
    pub device_name: &'a str,
    /// How many runs its runner has had.
    pub number: u64,
}

pub trait Subscriber: Send + Sync {
    /// `None` if the run is of no interest.
    fn begin(self: Arc<Self>, start: &Start) -> Result<Option<Box<dyn RunSubscriber>>>;
}

pub trait RunSubscriber {
    /// The observer of one segment.
    fn observer(&self, _plan: &Arc<Plan>) -> Result<Option<Box<dyn Observer>>> {
        Ok(None)
    }

    fn profiler(&self, _plan: &Arc<Plan>) -> Option<Box<dyn Profiler>> {
        None
    }
}

struct Registered {
    kind: &'static str,
    /// Such as ` into out`.
    place: String,
    subscriber: Arc<dyn Subscriber>,
}

static ACTIVE: PerProcess<Mutex<Vec<Registered>>> = PerProcess::new();

pub(crate) fn is_active() -> bool {
    !lock(ACTIVE.get()).is_empty()
}

/// While this lives, its subscriber is told of every launch in the process.
pub struct Registration(&'static str, ProcessId);

impl Registration {
    /// There is one of each `kind`, such as `a dump`, at a time.
    pub fn new<T>(
        kind: &'static str,
        place: String,
        make: impl FnOnce() -> Result<(Arc<dyn Subscriber>, T)>,
    ) -> Result<(Self, T)> {
        let mut active = lock(ACTIVE.get());
        if let Some(other) = active.iter().find(|other| other.kind == kind) {
            bail!("{kind}{} is already in progress", other.place);
        }
        let (subscriber, rest) = make()?;
        active.push(Registered { kind, place, subscriber });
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
pub(crate) struct Observation(Vec<Box<dyn RunSubscriber>>);

impl Observation {
    pub fn begin(start: &Start, is_internal: bool) -> Result<Self> {
        let subscribers: Vec<_> = match is_internal {
            true => Vec::new(),
            false => lock(ACTIVE.get()).iter().map(|active| active.subscriber.clone()).collect(),
        };
        let begun =
            subscribers.into_iter().filter_map(|subscriber| subscriber.begin(start).transpose());
        begun.collect::<Result<_>>().map(Self)
    }

    pub fn observer(&self, plan: &Arc<Plan>) -> Result<Option<Box<dyn Observer>>> {
        let all = self.0.iter().filter_map(|run| run.observer(plan).transpose());
        let mut all = all.collect::<Result<Vec<_>>>()?;
        Ok(if all.len() > 1 { Some(Box::new(Several(all))) } else { all.pop() })
    }

    pub fn profiler(&self, plan: &Arc<Plan>) -> Option<Box<dyn Profiler>> {
        self.0.iter().find_map(|run| run.profiler(plan))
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
