//! State that must not cross a `fork`: the child has none of the parent's threads.

use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from its forked descendants, without a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessId(u32);

impl ProcessId {
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which is async-signal-safe.
        REGISTER.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(count_fork));
        });
        Self(FORKS.load(Ordering::Relaxed))
    }
}

/// A static that is made on first use, and made afresh in a forked child.
pub struct PerProcess<T: 'static> {
    current: AtomicPtr<(ProcessId, T)>,
}

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()) }
    }

    pub fn get(&self) -> &'static T {
        let process = ProcessId::current();
        loop {
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: a published pointer comes from `Box::leak` and is never freed.
            if let Some((owner, value)) = unsafe { seen.as_ref() }
                && *owner == process
            {
                return value;
            }
            // The parent's value is leaked: dropping it could wait for threads that are gone.
            let fresh = Box::leak(Box::new((process, T::default())));
            let _ = self.current.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}

impl<T: Default + Send + Sync> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}
