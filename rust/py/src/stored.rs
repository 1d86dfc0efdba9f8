//! Tensors in files, and the dumps that hold them.

use ar_core::{DType, TensorDesc};
use ar_formats::binfile::{self, Head};
use ar_formats::dump::{self, Node};
use ar_formats::stored::{Element, Span, Stored};
use pyo3::prelude::*;

use crate::analysis::{to_json, watched};
use crate::arguments::Object;
use crate::array::array_of;
use crate::error::Result;
use crate::files::path_of;

/// A tensor's header. Its bytes are read when they are asked for.
#[pyclass(frozen, module = "ascend_runner._native")]
pub struct Record(Stored);

fn read_bytes<'py>(py: Python<'py>, span: &Span) -> Result<Object<'py>> {
    array_of(py, &TensorDesc::new(DType::U8, &[span.len])?, py.detach(|| span.read(span.len))?)
}

#[pymethods]
impl Record {
    /// The dtype's name, the format, the stored shape, and the logical one if it is known.
    #[getter]
    fn header(&self) -> (String, String, Vec<usize>, Option<Vec<usize>>) {
        let Stored { element, format, dims, logical, .. } = self.0;
        let logical = if format.is_plain() { Some(dims) } else { logical };
        (
            element.to_string(),
            format.to_string(),
            dims.to_vec(),
            logical.map(|shape| shape.to_vec()),
        )
    }

    #[getter]
    fn unblocked_shape(&self) -> Option<Vec<usize>> {
        self.0.unblocked_shape().map(|shape| shape.to_vec())
    }

    /// AscendCL's number for its dtype.
    #[getter]
    fn code(&self) -> Option<i32> {
        self.0.element.codes().0
    }

    /// Where its data is, which links to one file share.
    #[getter]
    fn identity(&self) -> Option<(u64, u64, usize)> {
        self.0.data.as_ref().map(|span| (span.identity.0, span.identity.1, span.offset))
    }

    #[getter]
    fn has_data(&self) -> bool {
        self.0.data.is_some()
    }

    #[getter]
    fn is_opaque(&self) -> bool {
        matches!(self.0.element, Element::Opaque(_))
    }

    #[getter]
    fn attributes(&self) -> Vec<(String, String)> {
        self.0.attributes.clone()
    }

    fn read<'py>(&self, py: Python<'py>) -> Result<Object<'py>> {
        let (desc, bytes) = py.detach(|| self.0.read())?;
        array_of(py, &desc, bytes)
    }

    fn objects<'py>(&self, py: Python<'py>) -> Result<Vec<(&str, Object<'py>)>> {
        self.0.objects.iter().map(|(name, span)| Ok((&**name, read_bytes(py, span)?))).collect()
    }

    /// Writes a BinFile of an opaque tensor, whose bytes are `payload`.
    fn save_opaque(&self, path: &Object, payload: &[u8]) -> Result<()> {
        let Stored { element, format, ref dims, .. } = self.0;
        let Some(dtype) = element.codes().0 else {
            return Err(
                ar_core::Error::unsupported(format_args!("BinFiles have no {element}")).into()
            );
        };
        let (head, file) = (
            Head { dtype, format, dims, logical: None, bytes: Some(payload.len()) },
            path_of(path)?,
        );
        Ok(path.py().detach(|| binfile::save(&file, &head, payload))?)
    }
}

/// A GE file's buffer or workspace.
#[pyclass(frozen, module = "ascend_runner._native")]
pub struct Bytes(Span);

#[pymethods]
impl Bytes {
    fn read<'py>(&self, py: Python<'py>) -> Result<Object<'py>> {
        read_bytes(py, &self.0)
    }
}

/// Each record of a BinFile.
#[pyfunction]
pub fn load(path: &Object) -> Result<Vec<Record>> {
    let file = path_of(path)?;
    Ok(path.py().detach(|| dump::read_resolved(&file))?.into_iter().map(Record).collect())
}

/// The name, whether it is an output, its index, whether it is its port's usual file, and its
/// header or why that cannot be read.
type EntryFacts = (String, bool, usize, bool, Option<Record>, Option<String>);
/// The operator's name, the time, attributes, the log, buffers and workspaces.
type GeFacts = (String, u64, Vec<(String, String)>, String, Vec<Bytes>, Vec<Bytes>);

#[derive(IntoPyObject)]
pub struct NodeFacts {
    path: String,
    type_name: String,
    kind: &'static str,
    step: Option<u64>,
    /// The text of its parameters, and why that cannot be read.
    params: (Option<String>, Option<String>),
    fault: Option<String>,
    ge: Option<GeFacts>,
    entries: Vec<EntryFacts>,
    children: Vec<NodeFacts>,
}

fn split<T>(result: ar_core::Result<T>) -> (Option<T>, Option<String>) {
    result.map_or_else(|error| (None, Some(error.to_string())), |value| (Some(value), None))
}

impl NodeFacts {
    fn of(node: Node, step: Option<u64>) -> Self {
        let entry = |dump::Entry { name, slot, stored }| {
            let is_usual = slot == dump::Slot::usual(slot.is_output, slot.index);
            let (record, error) = split(stored.map(Record));
            (name, slot.is_output, slot.index, is_usual, record, error)
        };
        let bytes = |spans: Vec<Span>| spans.into_iter().map(Bytes).collect();
        Self {
            path: node.path,
            type_name: node.type_name,
            kind: node.kind.name(),
            step,
            params: node.params.map_or((None, None), split),
            fault: node.fault,
            ge: node.ge.map(|ge| {
                (
                    ge.name,
                    ge.time,
                    ge.attributes,
                    ge.message,
                    bytes(ge.buffers),
                    bytes(ge.workspaces),
                )
            }),
            entries: node.entries.into_iter().map(entry).collect(),
            children: node.children.into_iter().map(|child| Self::of(child, step)).collect(),
        }
    }
}

/// The top-level nodes of every step, then the dump's problems and notes.
#[pyfunction]
pub fn read_dump(path: &Object) -> Result<(Vec<NodeFacts>, Vec<String>, Vec<String>)> {
    let folder = path_of(path)?;
    let dump = watched(path.py(), None, |progress| dump::Dump::open(&folder, &progress.stop))?;
    let nodes = dump
        .steps
        .into_iter()
        .flat_map(|step| step.nodes.into_iter().map(move |node| NodeFacts::of(node, step.number)));
    Ok((nodes.collect(), dump.problems, dump.notes))
}

/// The statistics of each, as JSON.
#[pyfunction]
pub fn summarize(py: Python, records: Vec<Py<Record>>, report: Option<&Object>) -> Result<String> {
    let tensors: Vec<_> = records.iter().map(|record| &record.get().0).collect();
    watched(py, report, |progress| to_json(&ar_analysis::summary::summarize(&tensors, progress)))
}
