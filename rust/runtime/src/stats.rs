use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// How often something has happened, and the host time that it has taken. Never reset.
#[derive(Default)]
pub struct Counter {
    count: AtomicU64,
    nanoseconds: AtomicU64,
}

impl Counter {
    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Ordering::Relaxed))
    }

    pub(crate) fn add_one(&self) {
        self.count.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn add_time_since(&self, start: Instant) {
        self.nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct Stats {
    /// Setups that had to plan.
    pub cache_misses: Counter,
    /// Setups that found their plan in the cache.
    pub cache_hits: Counter,
    pub cache_evictions: Counter,
    /// Launches, and the time inside them, which includes a run that the caller's thread computes.
    pub executes: Counter,
    /// Waits for a run to end.
    pub syncs: Counter,
}
