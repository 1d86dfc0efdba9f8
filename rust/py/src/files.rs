use std::path::PathBuf;
use std::sync::Mutex;

use ar_core::sync::lock;
use ar_core::{Error, layout};
use ar_formats::binfile;
use pyo3::prelude::*;

use crate::arguments::{self, Object, extract};
use crate::array::{HostArray, array_of};
use crate::error::Result;
use crate::tensor::format_named;

pub fn path_of(given: &Object) -> Result<PathBuf> {
    extract(given, "path", "a str or a path")
}

#[pyfunction]
pub fn save(
    path: &Object,
    value: &Object,
    format: &Object,
    logical_shape: Option<&Object>,
) -> Result<()> {
    let (py, path) = (path.py(), path_of(path)?);
    let array = HostArray::read(value, None)
        .map_err(|e| e.within(py, format_args!("cannot write {}", path.display())))?;
    let logical = logical_shape.map(|shape| arguments::shape(shape, "shape")).transpose()?;
    let desc = array.desc.in_format(format_named(format)?, logical);
    Ok(py.detach(|| binfile::save(&path, &(&desc).into(), array.bytes()))?)
}

#[pyfunction]
pub fn to_stored<'py>(logical: &Object<'py>, format: &Object) -> Result<Object<'py>> {
    let (py, array, format) =
        (logical.py(), HostArray::read(logical, None)?, format_named(format)?);
    let (stored, bytes) = py.detach(|| layout::to_stored(&array.desc, array.bytes(), format))?;
    array_of(py, &stored, bytes)
}

#[pyfunction]
pub fn to_logical<'py>(
    stored: &Object<'py>,
    format: &Object,
    shape: Option<&Object>,
) -> Result<Object<'py>> {
    let (py, array) = (stored.py(), HostArray::read(stored, None)?);
    let desc = array.desc.in_format(format_named(format)?, None);
    let shape = shape.map(|shape| arguments::shape(shape, "shape")).transpose()?;
    let (logical, bytes) =
        py.detach(|| layout::to_logical(&desc, array.bytes(), shape.as_deref()))?;
    array_of(py, &logical, bytes)
}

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
    ) -> Result<Self> {
        let reserve_bytes = reserve_bytes.map(|bytes| arguments::size(bytes, "reserve_bytes"));
        let options = ar_runtime::dump::Options {
            selection: serde_json::from_str(selection).map_err(Error::new)?,
            staging_bytes: arguments::size(staging_bytes, "staging_bytes")?,
            max_bytes: arguments::size(max_bytes, "max_bytes")? as u64,
            reserve_bytes: reserve_bytes.transpose()?.map(|bytes| bytes as u64),
        };
        let (py, path) = (path.py(), path_of(path)?);
        let dump = py.detach(|| ar_runtime::dump::Dump::start(&path, options))?;
        Ok(Self(Mutex::new(Some(dump))))
    }

    /// Returns the runs, tensors and bytes written, and the most staging memory used.
    fn finish(&self, py: Python, cut_by: Option<&str>) -> Result<(u64, u64, u64, usize)> {
        let dump = lock(&self.0).take().ok_or_else(|| Error::new("the dump has ended"))?;
        let summary = py.detach(|| dump.finish(cut_by))?;
        Ok((summary.runs, summary.tensors, summary.bytes, summary.peak_staging_bytes))
    }
}
