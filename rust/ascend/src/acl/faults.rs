//! Kernel faults, which arrive late and name only a stream and a task id.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use ar_acl_sys::*;
use ar_core::sync::Monitor;

use crate::acl::status::{AclResult, acl};

/// The first faults matter most, so later ones are dropped past this many.
const MAX_FAULTS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    device: u32,
    pub stream: u32,
    pub task: u32,
    pub code: i32,
}

type Getter = unsafe extern "C" fn(*const aclrtExceptionInfo) -> u32;

/// The callback has no user pointer, so these are the process's.
static GETTERS: OnceLock<[Getter; 4]> = OnceLock::new();
static FAULTS: LazyLock<Monitor<Vec<Fault>>> = LazyLock::new(Monitor::default);

/// Runs on AscendCL's threads, perhaps several at once, where it may call nothing but the getters.
unsafe extern "C" fn on_fault(info: *mut aclrtExceptionInfo) {
    let Some(getters) = GETTERS.get() else { return };
    // SAFETY: `info` is valid during this call.
    let [device, stream, task, code] = getters.map(|get| unsafe { get(info) });
    let mut faults = FAULTS.lock();
    if faults.len() < MAX_FAULTS {
        faults.push(Fault { device, stream, task, code: code as i32 });
    }
    drop(faults);
    FAULTS.notify();
}

/// CANN up to 9.1 has only `aclrtSetExceptionInfoCallback`, with one slot for the process. torch_npu
/// leaves that slot empty. The newer call, which keeps other libraries' callbacks, is preferred.
pub(crate) fn install(functions: &Functions) -> AclResult {
    let [Some(device), Some(stream), Some(task), Some(code)] = [
        functions.aclrtGetDeviceIdFromExceptionInfo,
        functions.aclrtGetStreamIdFromExceptionInfo,
        functions.aclrtGetTaskIdFromExceptionInfo,
        functions.aclrtGetErrorCodeFromExceptionInfo,
    ] else {
        return Ok(());
    };
    GETTERS.get_or_init(|| [device, stream, task, code]);
    // SAFETY: the callback is a function of this module, which Python never unloads.
    unsafe {
        match functions.aclrtExceptionInfoCallbackRegister {
            Some(_) => acl!(functions, optional aclrtExceptionInfoCallbackRegister(on_fault)),
            None => acl!(functions, optional aclrtSetExceptionInfoCallback(on_fault)),
        }
    }
}

/// A device's faults so far, oldest first. A callback may trail the synchronisation that reported
/// its fault, so this waits up to `patience` for the first.
pub(crate) fn pending(device: u32, patience: Duration) -> Vec<Fault> {
    let patience = if GETTERS.get().is_some() { patience } else { Duration::ZERO };
    let is_here = |fault: &Fault| fault.device == device;
    let faults = FAULTS.wait_until(|faults| faults.iter().any(is_here), Some(patience));
    faults.iter().copied().filter(is_here).collect()
}

/// Forgets a device's oldest `count` faults.
pub(crate) fn forget(device: u32, mut count: usize) {
    FAULTS.lock().retain(|fault| {
        let goes = fault.device == device && count > 0;
        count -= usize::from(goes);
        !goes
    });
}

/// The device tasks that one of a program's tasks became. One aclnn call may queue several.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    pub task: usize,
    pub stream: u32,
    /// The ids are those above this one, if it is known, up to `last`.
    pub after: Option<u32>,
    pub last: u32,
}

impl Mark {
    pub fn covers(&self, id: u32) -> bool {
        // Ids wrap, so they are compared by their distance from `last`.
        let span = self.after.map_or(u32::MAX / 2, |after| self.last.wrapping_sub(after));
        self.last.wrapping_sub(id) < span
    }
}
