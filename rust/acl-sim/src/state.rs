//! All of the simulator's state, and the one way into it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, c_void};
use std::sync::{LazyLock, Mutex, MutexGuard};

use ar_acl_sys::*;

use crate::heap::Memory;
use crate::objects::{
    ArgList, Binary, Capture, Descriptor, Event, Executor, Function, Model, Stream,
};

pub use crate::refusal::{Handle, Outcome, Refusal, lock, refuse, stale, violation};
use crate::settings::Controls;

#[derive(Default)]
pub struct Sim {
    pub controls: Controls,
    pub inits: usize,
    /// Each context's device.
    pub contexts: HashMap<Handle, u32>,
    /// Each device's default context, and how often it has been set.
    pub default_contexts: HashMap<u32, (Handle, usize)>,
    pub memory: Memory,
    pub streams: BTreeMap<Handle, Stream>,
    pub events: HashMap<Handle, Event>,
    pub captures: HashMap<Handle, Capture>,
    pub models: HashMap<Handle, Model>,
    pub descriptors: HashMap<Handle, Descriptor>,
    pub executors: HashMap<Handle, Executor>,
    pub binaries: HashMap<Handle, Binary>,
    pub functions: HashMap<Handle, Function>,
    pub arg_lists: HashMap<Handle, ArgList>,
    pub fault_callbacks: Vec<aclrtExceptionInfoCallback>,
    /// The one slot of the older call.
    pub only_fault_callback: Option<aclrtExceptionInfoCallback>,
    /// The stream that the scheduler ran last.
    pub running: Handle,
    handles: usize,
}

thread_local! {
    pub static CONTEXT: Cell<Handle> = const { Cell::new(0) };
    pub static LAST_TASK: Cell<u32> = const { Cell::new(0) };
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    pub static MESSAGE: RefCell<Option<CString>> = const { RefCell::new(None) };
}

pub fn sim() -> MutexGuard<'static, Sim> {
    static SIM: LazyLock<Mutex<Sim>> = LazyLock::new(Mutex::default);
    lock(&SIM)
}

impl Sim {
    pub fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        self.handles * 16
    }

    /// The calling thread's context and its device.
    pub fn context(&self) -> Outcome<(Handle, u32)> {
        let current = CONTEXT.get();
        let device = self.contexts.get(&current);
        device
            .map(|&device| (current, device))
            .ok_or_else(|| refuse(ACL_ERROR_RT_CONTEXT_NULL, "this thread has no context"))
    }
}

pub fn status(name: &str, outcome: Outcome) -> i32 {
    let Err(Refusal { code, message }) = outcome else { return ACL_SUCCESS };
    // Thread-locals are gone while a thread ends, and a late destructor may still call.
    let _ = MESSAGE
        .try_with(|slot| slot.replace(CString::new(format!("[simulated] {name}: {message}")).ok()));
    code
}

/// Counts the call and runs `body`, which is told whether a failure is to be injected.
pub fn enter<T>(
    name: &'static str,
    body: impl FnOnce(&mut Sim, Outcome) -> Outcome<T>,
) -> Outcome<T> {
    if IN_CALLBACK.get() {
        return Err(violation(
            ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            format!("{name} is called from a callback"),
        ));
    }
    let mut sim = sim();
    let injected = sim.controls.count_call(name);
    body(&mut sim, injected)
}

/// A call that does nothing when a failure is injected.
pub fn call(name: &'static str, body: impl FnOnce(&mut Sim) -> Outcome) -> i32 {
    status(name, enter(name, |sim, injected| injected.and_then(|()| body(sim))))
}

/// A call that releases something even when it fails, since a caller could not safely try again.
pub fn release(name: &'static str, body: impl FnOnce(&mut Sim) -> Outcome) -> i32 {
    status(name, enter(name, |sim, injected| body(sim).and(injected)))
}

/// # Safety
///
/// `out` is null or writable.
pub unsafe fn put<T>(out: *mut T, value: T) -> Outcome {
    // SAFETY: the caller's promise.
    let out =
        unsafe { out.as_mut() }.ok_or_else(|| refuse(ACL_ERROR_INVALID_PARAM, "a null pointer"))?;
    *out = value;
    Ok(())
}

/// A call that makes an object and returns its handle through `out`.
///
/// # Safety
///
/// `out` is null or writable.
pub unsafe fn create(
    name: &'static str,
    out: *mut *mut c_void,
    body: impl FnOnce(&mut Sim) -> Outcome<Handle>,
) -> i32 {
    // SAFETY: the caller's promise.
    call(name, |sim| unsafe {
        put(out, std::ptr::null_mut()).and_then(|()| put(out, body(sim)? as _))
    })
}
