//! What lets a configuration file dump a program that knows nothing of it.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::Result;

static LAUNCH_HOOK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// Has `hook` called before every later launch. A process has one.
#[pyfunction]
pub fn set_launch_hook(hook: Bound<PyAny>) {
    LAUNCH_HOOK.get_or_init(hook.py(), || hook.clone().unbind());
}

pub fn before_launch(py: Python, runner: &ar_runtime::Runner) -> Result<()> {
    if let Some(hook) = LAUNCH_HOOK.get(py)
        && !runner.is_internal()
        && !ar_core::task::is_in_operator()
    {
        hook.call0(py)?;
    }
    Ok(())
}

/// Turns the exit status 0 of this process into 2. Python's own exit handlers cannot, and nor
/// can any but glibc's.
#[pyfunction]
pub fn fail_at_exit() {
    #[cfg(target_env = "gnu")]
    glibc_fail_at_exit();
}

#[cfg(target_env = "gnu")]
fn glibc_fail_at_exit() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn fail(status: c_int, _: *mut c_void) {
        if status == 0 {
            // SAFETY: the interpreter has finished, and glibc lets a handler end the process.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(2);
            }
        }
    }
    // SAFETY: the handler is a function of this module, which Python never unloads.
    unsafe { on_exit(fail, std::ptr::null_mut()) };
}
