//! What tests can set, inject and count. `ACL_SIM="seed=3,streams=8"` gives the first settings.

use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;

use crate::refusal::{VIOLATIONS, lock};
use crate::settings::Injection;
use crate::state::sim;

/// # Safety
///
/// `text` is a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Keeps `text` until the next call of this.
fn lend(text: String) -> *const c_char {
    static LENT: Mutex<Option<CString>> = Mutex::new(None);
    lock(&LENT).insert(CString::new(text).unwrap_or_default()).as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclsimSet(key: *const c_char, value: i64) {
    // SAFETY: the caller passes a string.
    let (key, controls) = (unsafe { string(key) }, &mut sim().controls);
    if key == "seed" {
        controls.random.seed(value as u64);
    }
    controls.settings.insert(key, value);
}

/// Clears the settings, and the injections that have not fired.
#[unsafe(no_mangle)]
pub extern "C" fn aclsimReset() {
    let controls = &mut sim().controls;
    controls.settings.clear();
    controls.kernel_faults.clear();
    (controls.injection, controls.injected_into) = (None, "");
}

/// Makes a call of that name, or any call if it is empty, fail once after `skip` have gone well.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclsimFailCall(call: *const c_char, skip: i64, code: i32) {
    // SAFETY: the caller passes a string.
    sim().controls.injection = Some(Injection { call: unsafe { string(call) }, skip, code });
}

#[unsafe(no_mangle)]
pub extern "C" fn aclsimFailedCall() -> *const c_char {
    lend(sim().controls.injected_into.to_owned())
}

/// Makes a kernel fault when it runs, after `skip` more have.
#[unsafe(no_mangle)]
pub extern "C" fn aclsimFaultKernel(skip: i64, code: i32) {
    let controls = &mut sim().controls;
    controls.kernel_faults.insert(controls.kernels_run + skip, code);
}

/// `name=count` lines: each call so far, and as `live:kind` what has not been released.
#[unsafe(no_mangle)]
pub extern "C" fn aclsimCounts() -> *const c_char {
    let sim = sim();
    let live = [
        ("live:contexts", sim.contexts.len()),
        ("live:streams", sim.streams.len()),
        ("live:events", sim.events.len()),
        ("live:captures", sim.captures.len() + sim.models.len()),
        ("live:descriptors", sim.descriptors.len()),
        ("live:executors", sim.executors.len()),
        ("live:binaries", sim.binaries.len()),
        ("live:blocks", sim.memory.blocks()),
        ("live:bytes", sim.memory.bytes()),
    ];
    let calls = sim.controls.calls.iter().map(|(name, count)| format!("{name}={count}\n"));
    lend(calls.chain(live.map(|(name, count)| format!("{name}={count}\n"))).collect())
}

/// One line for each violation since this was last called.
#[unsafe(no_mangle)]
pub extern "C" fn aclsimTakeViolations() -> *const c_char {
    lend(std::mem::take(&mut *lock(&VIOLATIONS)).join("\n"))
}
