//! A mutex that a forked child never finds locked by a thread that it does not have.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// Should a holder be waiting for the forking thread after all, the fork goes ahead.
const PATIENCE: Duration = Duration::from_secs(2);

/// Threads that hold such a mutex, or are about to.
static HOLDERS: AtomicUsize = AtomicUsize::new(0);
static IS_FORKING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HELD: Cell<usize> = const { Cell::new(0) };
}

extern "C" fn before_fork() {
    IS_FORKING.store(true, SeqCst);
    let (own, start) = (HELD.get().min(1), Instant::now());
    while HOLDERS.load(SeqCst) > own && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}

extern "C" fn in_parent() {
    IS_FORKING.store(false, SeqCst);
}

extern "C" fn in_child() {
    HOLDERS.store(HELD.get().min(1), SeqCst);
    IS_FORKING.store(false, SeqCst);
}

/// Holds forks off.
struct Hold(PhantomData<*const ()>);

impl Hold {
    fn new() -> Self {
        if HELD.replace(HELD.get() + 1) == 0 {
            HOLDERS.fetch_add(1, SeqCst);
            while IS_FORKING.load(SeqCst) {
                HOLDERS.fetch_sub(1, SeqCst);
                std::thread::yield_now();
                HOLDERS.fetch_add(1, SeqCst);
            }
        }
        Self(PhantomData)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if HELD.replace(HELD.get() - 1) == 1 {
            HOLDERS.fetch_sub(1, SeqCst);
        }
    }
}

/// For what a child goes on using, such as a runner. A fork waits for its holders, so hold it briefly.
pub struct ForkSafe<T>(Mutex<T>);

pub struct ForkSafeGuard<'a, T> {
    // Unlocked before forks are let go.
    value: MutexGuard<'a, T>,
    _hold: Hold,
}

impl<T> ForkSafe<T> {
    pub fn new(value: T) -> Self {
        static REGISTER: Once = Once::new();
        // SAFETY: the handlers use only atomics, a plain thread-local and the clock.
        REGISTER.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> ForkSafeGuard<'_, T> {
        let _hold = Hold::new();
        ForkSafeGuard { value: lock(&self.0), _hold }
    }
}

impl<T: Default> Default for ForkSafe<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for ForkSafeGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ForkSafeGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
