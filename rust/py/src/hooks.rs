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

/// Calls `runner`, which is on the CPU and this operator's alone, from inside a run.
#[pyfunction]
pub fn run_nested<'py>(
    runner: &Bound<'py, PyAny>,
    inputs: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    ar_core::task::as_nested_run(|| runner.call1((inputs,)))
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
