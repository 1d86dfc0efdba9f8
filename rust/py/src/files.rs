use std::path::PathBuf;
use std::sync::Mutex;

use ar_core::sync::lock;
use ar_core::{Error, TensorDesc, layout};
use ar_formats::binfile;
use pyo3::prelude::*;

use crate::arguments::{self, Object, extract};
use crate::array::{HostArray, array_of};
use crate::error::Result;
use crate::tensor::format_named;

fn path_of(given: &Object) -> Result<PathBuf> {
    extract(given, "path", "a str or a path")
}

fn stored_desc(array: &HostArray, format: &Object) -> Result<TensorDesc> {
    Ok(array.desc.in_format(format_named(format)?, None))
}

#[pyfunction]
pub fn save(path: &Object, value: &Object, format: &Object) -> Result<()> {
    let (py, path) = (path.py(), path_of(path)?);
    let array = HostArray::read(value, None)
        .map_err(|e| e.within(py, format_args!("cannot write {}", path.display())))?;
    let desc = stored_desc(&array, format)?;
    Ok(py.detach(|| binfile::save(&path, &desc, array.bytes()))?)
}

/// The array in its stored shape, the name of its format, and its logical shape if the file has it.
#[pyfunction]
pub fn load<'py>(path: &Object<'py>) -> Result<(Object<'py>, String, Option<Vec<usize>>)> {
    let (py, path) = (path.py(), path_of(path)?);
    let (desc, bytes) = py.detach(|| binfile::load(&path))?;
    Ok((
        array_of(py, &desc, bytes)?,
        desc.format().to_string(),
        desc.logical_shape().map(<[_]>::to_vec),
    ))
}

#[pyfunction]
pub fn to_logical<'py>(
    stored: &Object<'py>,
    format: &Object,
    shape: Option<&Object>,
) -> Result<Object<'py>> {
    let (py, array) = (stored.py(), HostArray::read(stored, None)?);
    let desc = stored_desc(&array, format)?;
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
    fn new(path: &Object, staging_bytes: &Object) -> Result<Self> {
        let (py, path, staging_bytes) =
            (path.py(), path_of(path)?, arguments::size(staging_bytes, "staging_bytes")?);
        let dump = py.detach(|| ar_runtime::dump::Dump::start(&path, staging_bytes))?;
        Ok(Self(Mutex::new(Some(dump))))
    }

    /// Returns the runs, tensors and bytes written, and the most staging memory used.
    fn finish(&self, py: Python) -> Result<(u64, u64, u64, usize)> {
        let dump = lock(&self.0).take().ok_or_else(|| Error::new("the dump has ended"))?;
        let summary = py.detach(|| dump.finish())?;
        Ok((summary.runs, summary.tensors, summary.bytes, summary.peak_staging_bytes))
    }
}
