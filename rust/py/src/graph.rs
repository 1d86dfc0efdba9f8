//! The builder behind `ascend_runner.Graph`, which checks Python's types before calling it.

use std::collections::HashSet;
use std::sync::Arc;

use ar_core::graph::{Late, SourceLine, ValueId};
use ar_core::op::{Custom, DimSpec, intern};
use ar_core::program::Region;
use ar_core::{
    Dim, Error, Format, HostBuffer, Op, Signature, TensorDesc, ensure, layout, shape_from,
};
use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Object, format_named, show_dims};
use crate::array::{HostArray, from_numpy_dtype, frozen_bytes, to_numpy_dtype};
use crate::custom::Hooks;
use crate::error::Result;
use crate::tensor::Tensor;

#[pyclass(module = "ascend_runner._native")]
pub struct Graph {
    /// Runners share it, until it is next changed.
    pub graph: Arc<ar_core::Graph>,
    /// One copy of each source file's name.
    files: HashSet<Arc<str>>,
}

fn dim_specs(json: &str) -> Result<Vec<DimSpec>> {
    let refusal = |_| Error::new(format_args!("given shape {json}, expected integers and names"));
    Ok(serde_json::from_str(json).map_err(refusal)?)
}

fn own_copy(value: &Object) -> Result<(TensorDesc, Arc<HostBuffer>)> {
    if let Ok(tensor) = value.cast::<Tensor>() {
        let desc = tensor.get().0.desc();
        ensure!(desc.format() == Format::ND, "given {desc}, expected a tensor in ND");
    }
    let array = HostArray::read(value, None)?;
    if let Some(bytes) = frozen_bytes(value, &array) {
        return Ok((array.desc, bytes));
    }
    Ok((array.desc, Arc::new(value.py().detach(|| HostBuffer::copy_of(array.bytes()))?)))
}

impl Graph {
    fn edited(&mut self) -> &mut ar_core::Graph {
        Arc::make_mut(&mut self.graph)
    }

    fn source(&mut self, (file, line): (String, u32)) -> SourceLine {
        let file = self.files.get(file.as_str()).cloned().unwrap_or_else(|| file.into());
        self.files.insert(file.clone());
        SourceLine { file, line }
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new(name: &str) -> Result<Self> {
        Ok(Self { graph: ar_core::Graph::new(name)?.into(), files: HashSet::new() })
    }

    fn add_input(
        &mut self,
        name: &str,
        dtype: &Bound<PyArrayDescr>,
        shape: &str,
        format: &Object,
    ) -> Result<ValueId> {
        Ok(self.edited().add_input(
            name,
            from_numpy_dtype(dtype)?,
            &dim_specs(shape)?,
            format_named(format)?,
        )?)
    }

    fn add_constant(&mut self, name: Option<&str>, value: &Object) -> Result<ValueId> {
        let (desc, data) = own_copy(value)?;
        Ok(self.edited().add_constant(name, desc, data)?)
    }

    /// If the value is a constant, a new one that has its contents in `format`.
    fn convert_constant(&mut self, value: ValueId, format: &Object) -> Result<Option<ValueId>> {
        let Some(Region::Weight(index)) = self.graph.home(value) else { return Ok(None) };
        // It may be a view, whose shape is its own.
        let Signature { dtype, dims, .. } = self.graph.values()[value].signature;
        let Some(shape) = dims.iter().map(|dim| dim.known()).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let (data, desc) = (&self.graph.constants()[index].data, TensorDesc::new(dtype, &shape)?);
        let (desc, data) = layout::to_stored(&desc, data, format_named(format)?)?;
        Ok(Some(self.edited().add_constant(None, desc, Arc::new(data))?))
    }

    fn add_variable(
        &mut self,
        name: &str,
        value: &Object,
        shape: Option<&str>,
        on_host: bool,
    ) -> Result<ValueId> {
        let (desc, data) = own_copy(value)?;
        let fixed =
            || Ok(desc.shape().iter().map(|&length| DimSpec::Length(length as i64)).collect());
        Ok(self.edited().add_variable(
            name,
            &shape.map_or_else(fixed, dim_specs)?,
            desc,
            data,
            on_host,
        )?)
    }

    /// Returns the node's index and its outputs.
    fn add_node(
        &mut self,
        op: &str,
        inputs: Vec<ValueId>,
        late: Vec<(String, ValueId)>,
        declared: Vec<(Bound<PyArrayDescr>, Vec<Option<usize>>)>,
        stream: usize,
        source: (String, u32),
    ) -> Result<(usize, Vec<ValueId>)> {
        let source = self.source(source);
        let op = Op::from_json(op)
            .map_err(|error| error.within(format_args!("given the parameters {op}")))?;
        let signature = |(dtype, dims): (Bound<PyArrayDescr>, Vec<Option<usize>>)| {
            let dims =
                shape_from(dims.into_iter().map(|dim| dim.map_or(Dim::Unknown, Dim::Known)))?;
            Ok(Signature::new(from_numpy_dtype(&dtype)?, dims))
        };
        let declared = declared.into_iter().map(signature).collect::<Result<_>>()?;
        let late = late.into_iter().map(|(place, value)| Late { place, value }).collect();
        let node = self.edited().add_late_node(op, &inputs, late, declared, stream, source)?;
        Ok((node, self.graph.nodes()[node].outputs.to_vec()))
    }

    /// `inputs` are those that are present, each with its place among all that are declared.
    #[expect(clippy::too_many_arguments)]
    fn add_custom(
        &mut self,
        name: &str,
        ports: [Vec<String>; 2],
        inputs: Vec<(usize, ValueId)>,
        attributes: &str,
        hooks: Py<PyAny>,
        stream: usize,
        source: (String, u32),
    ) -> Result<(usize, Vec<ValueId>)> {
        let ((positions, inputs), source): ((_, Vec<_>), _) =
            (inputs.into_iter().unzip(), self.source(source));
        let custom = Custom {
            name: intern(name),
            ports: ports.map(|names| names.iter().map(|name| intern(name)).collect()),
            positions,
            attributes: serde_json::from_str(attributes).map_err(Error::new)?,
            definition: Arc::new(Hooks(hooks)),
        };
        let node = self.edited().add_node(Op::Custom(Box::new(custom)), &inputs, stream, source)?;
        Ok((node, self.graph.nodes()[node].outputs.to_vec()))
    }

    fn add_output(
        &mut self,
        name: &str,
        value: ValueId,
        stream: usize,
        source: (String, u32),
    ) -> Result<()> {
        let source = self.source(source);
        Ok(self.edited().add_output(name, value, stream, source)?)
    }

    fn enter_scope(&mut self, name: &str) -> Result<()> {
        Ok(self.edited().enter_scope(name)?)
    }

    fn name_source(&mut self, name: &str) {
        self.edited().name_source(name);
    }

    fn leave_scope(&mut self) {
        self.edited().leave_scope();
    }

    fn is_variable(&self, value: ValueId) -> bool {
        matches!(self.graph.home(value), Some(Region::Variable(_)))
    }

    fn is_on_host(&self, value: ValueId) -> bool {
        self.graph.is_on_host(value)
    }

    fn format(&self, value: ValueId) -> String {
        self.graph.values()[value].signature.format.to_string()
    }

    fn dtype<'py>(&self, py: Python<'py>, value: ValueId) -> PyResult<Bound<'py, PyArrayDescr>> {
        to_numpy_dtype(py, self.graph.values()[value].signature.dtype)
    }

    fn shape<'py>(&self, py: Python<'py>, value: ValueId) -> PyResult<Bound<'py, PyTuple>> {
        show_dims(py, &self.graph.values()[value].signature.dims, self.graph.dim_names())
    }
}
