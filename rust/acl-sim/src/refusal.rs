//! Why a call fails.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ar_acl_sys::*;

/// A number that stands for an object. None is ever given out twice, so stale ones are noticed.
pub type Handle = usize;

/// Why a call fails.
pub struct Refusal {
    pub code: i32,
    pub message: String,
}

pub type Outcome<T = ()> = Result<T, Refusal>;

/// What the real library refuses too.
pub fn refuse(code: i32, message: impl ToString) -> Refusal {
    Refusal { code, message: message.to_string() }
}

pub static VIOLATIONS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// What the real library might let pass, with undefined results. It is noted even if ignored.
pub fn violation(code: i32, message: impl ToString) -> Refusal {
    lock(&VIOLATIONS).push(message.to_string());
    refuse(code, message)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn stale(kind: &str) -> Refusal {
    violation(
        ACL_ERROR_RT_INVALID_HANDLE,
        format!("the {kind} is destroyed, used up or was never made"),
    )
}
