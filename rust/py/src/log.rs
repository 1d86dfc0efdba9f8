//! Messages for Python's `logging`, sent from the calling thread.

use ar_runtime::Runner;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub const DEBUG: u8 = 10;
pub const INFO: u8 = 20;
pub const WARNING: u8 = 30;

fn logger(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static LOGGER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let find =
        || py.import("logging")?.call_method1("getLogger", ("ascend_runner",)).map(Bound::unbind);
    Ok(LOGGER.get_or_try_init(py, find)?.bind(py))
}

pub fn is_enabled(py: Python, level: u8) -> PyResult<bool> {
    logger(py)?.call_method1(intern!(py, "isEnabledFor"), (level,))?.is_truthy()
}

/// Logs `lines` with ATB's prefix: the runner's name and its execute count.
pub fn write<I: IntoIterator<Item = String>>(
    py: Python,
    level: u8,
    runner: &Runner,
    lines: impl FnOnce() -> I,
) -> PyResult<()> {
    if is_enabled(py, level)? {
        let prefix = format!("{}:{}", runner.name(), runner.stats().executes.count());
        for line in lines() {
            logger(py)?.call_method1("log", (level, format!("{prefix} {line}")))?;
        }
    }
    Ok(())
}
