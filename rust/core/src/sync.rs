//! Thin layers over the standard threads and locks, which keep no process-wide state for a `fork` to break.

#[cfg(not(feature = "shuttle"))]
use std::sync as scheduled;
use std::sync::{OnceLock, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use scheduled::atomic::{AtomicUsize, Ordering};
use scheduled::{Condvar, Mutex, MutexGuard};
#[cfg(feature = "shuttle")]
pub use shuttle;
#[cfg(feature = "shuttle")]
use shuttle::sync as scheduled;

use crate::{Error, Result};

/// Starts a named thread. Failing to is an error, not a panic.
pub fn spawn(
    name: impl Into<String>,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let spawned = Builder::new().name(name.into()).spawn(work);
    spawned.map_err(|cause| Error::new(cause).within("cannot start a thread"))
}

/// Locks without regard to poisoning: our critical sections leave their data whole at every step.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value that threads can wait on. Notifying makes no system call unless one of them is waiting.
#[derive(Default)]
pub struct Monitor<T> {
    value: Mutex<T>,
    changed: Condvar,
    waiters: AtomicUsize,
}

impl<T> Monitor<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Condvar::new(), waiters: AtomicUsize::new(0) }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks once `ready` holds, or once `timeout` has passed.
    pub fn wait_until(
        &self,
        ready: impl Fn(&T) -> bool,
        timeout: Option<Duration>,
    ) -> MutexGuard<'_, T> {
        let guard = self.lock();
        if ready(&guard) || timeout == Some(Duration::ZERO) {
            return guard;
        }
        // Counted under the lock, so whoever changes the value next sees the count.
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let pending = |value: &mut T| !ready(value);
        let guard = match timeout {
            None => self.changed.wait_while(guard, pending).unwrap_or_else(PoisonError::into_inner),
            Some(timeout) => {
                let woken = self.changed.wait_timeout_while(guard, timeout, pending);
                woken.unwrap_or_else(PoisonError::into_inner).0
            }
        };
        self.waiters.fetch_sub(1, Ordering::Relaxed);
        guard
    }

    /// Wakes every waiter. Call it after changing the value.
    pub fn notify(&self) {
        if self.waiters.load(Ordering::Relaxed) > 0 {
            self.changed.notify_all();
        }
    }
}

/// A value that is set once. Looking at it takes no lock, which a forked child might find held.
pub struct Latch<T> {
    value: OnceLock<T>,
    signal: Monitor<()>,
}

impl<T> Default for Latch<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), signal: Monitor::default() }
    }
}

impl<T> Latch<T> {
    /// The first value stays.
    pub fn set(&self, value: T) {
        self.value.get_or_init(|| value);
        // A waiter that saw no value has been counted by the time that it gives up this lock.
        drop(self.signal.lock());
        self.signal.notify();
    }

    /// `None` if it has not been set within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<&T> {
        if self.value.get().is_none() && !timeout.is_zero() {
            drop(self.signal.wait_until(|()| self.value.get().is_some(), Some(timeout)));
        }
        self.value.get()
    }
}

#[cfg(all(test, not(feature = "shuttle")))]
mod tests {
    use super::*;

    #[test]
    fn a_latch_is_read_while_its_lock_is_held() {
        let latch = Latch::default();
        let held = latch.signal.lock();
        assert_eq!(latch.wait(Duration::ZERO), None);
        drop(held);
        latch.set(7);
        let _held = latch.signal.lock();
        assert_eq!(latch.wait(Duration::from_secs(1)), Some(&7));
    }
}
