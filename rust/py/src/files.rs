use std::path::PathBuf;

use ar_core::layout;
use ar_formats::binfile;
use pyo3::prelude::*;

use crate::arguments::{self, Object, extract, format_named};
use crate::array::{HostArray, array_of};
use crate::error::Result;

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
    let array = HostArray::read_bytes(value, None)
        .map_err(|e| e.within(py, format_args!("cannot write {}", path.display())))?;
    let logical = logical_shape.map(|shape| arguments::shape(shape, "shape")).transpose()?;
    let desc = array.desc.in_format(format_named(format)?, logical);
    Ok(py.detach(|| binfile::save(&path, &(&desc).into(), array.bytes()))?)
}

#[pyfunction]
pub fn to_stored<'py>(logical: &Object<'py>, format: &Object) -> Result<Object<'py>> {
    let (py, array, format) =
        (logical.py(), HostArray::read_bytes(logical, None)?, format_named(format)?);
    let (stored, bytes) = py.detach(|| layout::to_stored(&array.desc, array.bytes(), format))?;
    array_of(py, &stored, bytes)
}

#[pyfunction]
pub fn to_logical<'py>(
    stored: &Object<'py>,
    format: &Object,
    shape: Option<&Object>,
) -> Result<Object<'py>> {
    let (py, array) = (stored.py(), HostArray::read_bytes(stored, None)?);
    let desc = array.desc.in_format(format_named(format)?, None);
    let shape = shape.map(|shape| arguments::shape(shape, "shape")).transpose()?;
    let (logical, bytes) =
        py.detach(|| layout::to_logical(&desc, array.bytes(), shape.as_deref()))?;
    array_of(py, &logical, bytes)
}
