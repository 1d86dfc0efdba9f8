//! Thin layers over the standard locks, which keep no process-wide state for a `fork` to break.

#[cfg(not(feature = "shuttle"))]
use std::sync as scheduled;
use std::sync::PoisonError;
use std::time::Duration;

use scheduled::atomic::{AtomicUsize, Ordering};
use scheduled::{Condvar, Mutex, MutexGuard};
#[cfg(feature = "shuttle")]
pub use shuttle;
#[cfg(feature = "shuttle")]
use shuttle::sync as scheduled;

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
