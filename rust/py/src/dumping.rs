//! Dumps and watches, and the hook by which a configuration file starts them.

use std::sync::Mutex;

use ar_core::Error;
use ar_core::sync::lock;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use serde_json::json;

use crate::arguments::{self, Object};
use crate::error::Result;
use crate::files::path_of;

/// A dump in progress.
#[pyclass(frozen, module = "ascend_runner._native")]
pub struct Dump(Mutex<Option<ar_runtime::dump::Dump>>);

#[pymethods]
impl Dump {
    #[new]
    fn new(
        path: &Object,
        selection: &str,
        staging_bytes: &Object,
        max_bytes: &Object,
        reserve_bytes: Option<&Object>,
        is_configured: bool,
    ) -> Result<Self> {
        let reserve_bytes = reserve_bytes.map(|bytes| arguments::size(bytes, "reserve_bytes"));
        let options = ar_runtime::dump::Options {
            selection: serde_json::from_str(selection).map_err(Error::new)?,
            staging_bytes: arguments::size(staging_bytes, "staging_bytes")?,
            max_bytes: arguments::size(max_bytes, "max_bytes")? as u64,
            reserve_bytes: reserve_bytes.transpose()?.map(|bytes| bytes as u64),
            is_configured,
        };
        let (py, path) = (path.py(), path_of(path)?);
        let dump = py.detach(|| ar_runtime::dump::Dump::start(&path, options))?;
        Ok(Self(Mutex::new(Some(dump))))
    }

    /// Returns, as JSON, the figures and what part of the selection took nothing.
    fn finish(&self, py: Python, cut_by: Option<&str>) -> Result<String> {
        let dump = lock(&self.0).take().ok_or_else(|| Error::new("the dump has ended"))?;
        Ok(json!(py.detach(|| dump.finish(cut_by))?).to_string())
    }
}

/// A watch in progress.
#[pyclass(frozen, module = "ascend_runner._native")]
pub struct Watch(ar_runtime::watch::Watch);

#[pymethods]
impl Watch {
    #[new]
    fn new(path: &Object, options: &str) -> Result<Self> {
        let (py, path) = (path.py(), path_of(path)?);
        let options = serde_json::from_str(options).map_err(Error::new)?;
        Ok(Self(py.detach(|| ar_runtime::watch::Watch::start(&path, options))?))
    }

    /// As JSON: those that were dumped, and the number of all.
    fn incidents(&self, py: Python) -> String {
        json!(py.detach(|| self.0.incidents())).to_string()
    }

    fn write(&self, py: Python) -> Result<usize> {
        Ok(py.detach(|| self.0.write())?)
    }

    fn finish(&self, py: Python) -> Result<()> {
        Ok(py.detach(|| self.0.finish())?)
    }
}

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

/// Turns the exit status 0 of this process into 2. Python's own exit handlers cannot.
#[pyfunction]
pub fn fail_at_exit() {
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
