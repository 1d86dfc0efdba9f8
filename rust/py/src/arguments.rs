//! Reading Python arguments, with errors that say what was given and what was expected.

use std::cell::OnceCell;
use std::collections::HashMap;

use ar_core::graph::Port;
use ar_core::{Dim, Error, Format, Shape, bail, ensure, shape_from};
use indexmap::IndexSet;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString, PyTuple};
use serde::Serialize;

use crate::error::Result;

pub type Object<'py> = Bound<'py, PyAny>;

pub fn unexpected(given: &Object, what: &str, expected: &str) -> Error {
    let shown = given.repr().map_or_else(|_| "?".to_owned(), |repr| repr.to_string());
    let shown: String = shown.chars().take(80).collect();
    Error::new(format_args!("{what}: given {shown}, expected {expected}"))
}

pub fn extract<'py, T: FromPyObjectOwned<'py>>(
    given: &Object<'py>,
    what: &str,
    expected: &str,
) -> Result<T> {
    given.extract().map_err(|_| unexpected(given, what, expected).into())
}

pub fn size(given: &Object, what: &str) -> Result<usize> {
    extract(given, what, "an integer from 0 to 2**64 - 1")
}

pub fn shape(given: &Object, what: &str) -> Result<Shape> {
    let lengths: Vec<usize> = match given.extract() {
        Ok(length) => vec![length],
        Err(_) => extract(given, what, "a shape of integers, none negative")?,
    };
    Ok(shape_from(lengths).map_err(|error| error.within(what))?)
}

pub fn seconds(given: &Object, what: &str) -> Result<std::time::Duration> {
    let duration =
        given.extract().ok().and_then(|s| std::time::Duration::try_from_secs_f64(s).ok());
    Ok(duration
        .ok_or_else(|| unexpected(given, what, "a finite number of seconds, not negative"))?)
}

/// What the caller gave for each of `ports`, from a mapping and from keyword arguments.
pub fn by_port<'py>(
    ports: &[Port],
    kind: &str,
    mapping: Option<&Object<'py>>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> Result<Vec<Option<Object<'py>>>> {
    let mut found = vec![None; ports.len()];
    let names = || ports.iter().map(|port| &port.name).collect::<Vec<_>>();
    let (mut next, numbers) = (0, OnceCell::new());
    let mut place = |key: Object, value| -> Result<()> {
        let name = key.cast::<PyString>().ok().and_then(|name| name.to_str().ok());
        // Callers tend to keep the graph's order, and then no table is needed.
        let is_next = ports.get(next).is_some_and(|port| Some(port.name.as_str()) == name);
        let table =
            || ports.iter().map(|port| port.name.as_str()).zip(0..).collect::<HashMap<_, usize>>();
        let look_up = || numbers.get_or_init(table).get(name?).copied();
        let Some(index) = is_next.then_some(next).or_else(look_up) else {
            bail!("there is no {kind} {key:?}; the {kind}s are {:?}", names());
        };
        next = index + 1;
        ensure!(found[index].replace(value).is_none(), "{kind} {key:?} is given twice");
        Ok(())
    };
    if let Some(mapping) = mapping {
        let Ok(mapping) = mapping.cast::<PyMapping>() else {
            let expected = format!("a dict with keys from {:?}", names());
            return Err(unexpected(mapping, &format!("{kind}s"), &expected).into());
        };
        for item in mapping.items()? {
            let (key, value) = item.extract()?;
            place(key, value)?;
        }
    }
    for (key, value) in keywords.into_iter().flatten() {
        place(key, value)?;
    }
    Ok(found)
}

pub fn to_json(value: &impl Serialize) -> ar_core::Result<String> {
    serde_json::to_string(value).map_err(Error::new)
}

/// Each axis as a length, a dimension's name or `None`.
pub fn show_dims<'py>(
    py: Python<'py>,
    dims: &[Dim],
    names: &IndexSet<String>,
) -> PyResult<Bound<'py, PyTuple>> {
    let convert = |dim: &Dim| match *dim {
        Dim::Named(index) => (&names[index]).into_py_any(py),
        other => other.known().into_py_any(py),
    };
    PyTuple::new(py, dims.iter().map(convert).collect::<PyResult<Vec<_>>>()?)
}

pub fn format_named(name: &Object) -> Result<Format> {
    Ok(extract::<String>(name, "format", "a name such as \"FRACTAL_NZ\"")?.parse()?)
}
