//! What tests can set, inject and count. `ACL_SIM="seed=3,streams=8"` gives the first settings.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;

use crate::state::{Outcome, VIOLATIONS, lock, refuse, sim};

struct Injection {
    /// Empty for any call.
    call: String,
    skip: i64,
    code: i32,
}

pub struct Controls {
    settings: HashMap<String, i64>,
    pub random: fastrand::Rng,
    calls: HashMap<&'static str, i64>,
    injection: Option<Injection>,
    /// The call that the last injected failure hit.
    pub injected_into: &'static str,
    kernels_run: i64,
    /// Each kernel that is to fault, by its number, with its code.
    kernel_faults: HashMap<i64, i32>,
}

impl Default for Controls {
    fn default() -> Self {
        let given = std::env::var("ACL_SIM").unwrap_or_default();
        let parse = |pair: &str| {
            pair.split_once('=')
                .and_then(|(key, value)| Some((key.to_owned(), value.parse().ok()?)))
        };
        let settings: HashMap<_, i64> = given.split(',').filter_map(parse).collect();
        Self {
            random: fastrand::Rng::with_seed(settings.get("seed").copied().unwrap_or(0) as u64),
            settings,
            calls: HashMap::new(),
            injection: None,
            injected_into: "",
            kernels_run: 0,
            kernel_faults: HashMap::new(),
        }
    }
}

impl Controls {
    pub fn setting(&self, key: &str) -> Option<i64> {
        self.settings.get(key).copied()
    }

    /// Whether `key` is on for everything, or as `key:name` for this.
    pub fn is_on_for(&self, key: &str, name: &str) -> bool {
        let applies = |set: &str| {
            set.strip_prefix(key)
                .is_some_and(|rest| rest.is_empty() || rest.strip_prefix(':') == Some(name))
        };
        self.settings.iter().any(|(set, &value)| value != 0 && applies(set))
    }

    /// For a call that cannot fail.
    pub fn note_call(&mut self, name: &'static str) {
        *self.calls.entry(name).or_default() += 1;
    }

    pub fn count_call(&mut self, name: &'static str) -> Outcome {
        self.note_call(name);
        if let Some(code) = self.setting(name) {
            return Err(refuse(code as i32, "it is set to fail"));
        }
        let is_due = |injection: &mut Injection| {
            let matches = injection.call.is_empty() || injection.call == name;
            injection.skip -= i64::from(matches);
            injection.skip < 0
        };
        let Some(injection) = self.injection.take_if(is_due) else { return Ok(()) };
        self.injected_into = name;
        Err(refuse(injection.code, "an injected failure"))
    }

    pub fn count_kernel(&mut self) -> Outcome {
        self.kernels_run += 1;
        let fault = self.kernel_faults.remove(&(self.kernels_run - 1));
        fault.map_or(Ok(()), |code| Err(refuse(code, "an injected kernel fault")))
    }
}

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
