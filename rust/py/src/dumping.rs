//! Dumps and watches in progress.

use std::sync::Mutex;

use ar_core::Error;
use ar_core::sync::lock;
use pyo3::prelude::*;
use serde_json::json;

use crate::arguments::{self, Object};
use crate::error::Result;
use crate::files::path_of;

/// A dump in progress.
#[pyclass(frozen, module = "ascend_runner._native")]
pub struct Dump(Mutex<Option<ar_observe::dump::Dump>>);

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
        let options = ar_observe::dump::Options {
            selection: serde_json::from_str(selection).map_err(Error::new)?,
            staging_bytes: arguments::size(staging_bytes, "staging_bytes")?,
            max_bytes: arguments::size(max_bytes, "max_bytes")? as u64,
            reserve_bytes: reserve_bytes.transpose()?.map(|bytes| bytes as u64),
            is_configured,
        };
        let (py, path) = (path.py(), path_of(path)?);
        let dump = py.detach(|| ar_observe::dump::Dump::start(&path, options))?;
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
pub struct Watch(ar_observe::watch::Watch);

#[pymethods]
impl Watch {
    #[new]
    fn new(path: &Object, options: &str) -> Result<Self> {
        let (py, path) = (path.py(), path_of(path)?);
        let options = serde_json::from_str(options).map_err(Error::new)?;
        Ok(Self(py.detach(|| ar_observe::watch::Watch::start(&path, options))?))
    }

    /// As JSON: those that were dumped, and the number of all.
    fn incidents(&self, py: Python) -> Result<String> {
        Ok(json!(py.detach(|| self.0.incidents())?).to_string())
    }

    fn write(&self, py: Python) -> Result<usize> {
        Ok(py.detach(|| self.0.write())?)
    }

    fn finish(&self, py: Python) -> Result<()> {
        Ok(py.detach(|| self.0.finish())?)
    }
}
