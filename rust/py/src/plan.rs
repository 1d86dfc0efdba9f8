use std::ops::Range;
use std::sync::Arc;

use ar_core::graph::Port;
use ar_core::program;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PySlice, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::arguments::{Object, extract};
use crate::array::{fill, to_numpy_dtype};
use crate::custom::Operators;
use crate::error::Result;
use crate::execution::{Binding, Request, Run};
use crate::tensor::Arrays;

/// Tasks on streams, their waits and their memory, for one set of shapes. It never changes.
#[pyclass(frozen, module = "ascend_runner")]
pub struct Plan {
    pub runner: Arc<ar_runtime::Runner>,
    pub plan: Arc<ar_runtime::Plan>,
    operators: Operators,
    tasks: PyOnceLock<Py<PyTuple>>,
}

impl Plan {
    pub fn new(
        runner: Arc<ar_runtime::Runner>,
        plan: Arc<ar_runtime::Plan>,
        operators: Operators,
    ) -> Self {
        Self { runner, plan, operators, tasks: PyOnceLock::new() }
    }

    fn bound<'py>(
        &self,
        py: Python<'py>,
        [inputs, outputs, workspace]: [Option<&Object<'py>>; 3],
        named: Option<&Bound<'py, PyDict>>,
        arrays: Arrays,
    ) -> Result<Binding> {
        let graph = self.plan.graph();
        Request::read(py, &self.runner, graph, inputs, named, arrays)?
            .with_memory(&self.runner, graph, outputs, workspace)?
            .bind(py, &self.runner, &self.plan, &self.operators)
    }

    fn describe<'py>(&self, py: Python<'py>, ports: &[Port]) -> PyResult<Bound<'py, PyDict>> {
        let described = PyDict::new(py);
        for port in ports {
            let declared = self.plan.graph().values()[port.value].signature;
            let known = if self.plan.knows(port.value) {
                self.plan.desc(port.value).into()
            } else {
                declared
            };
            let shape = PyTuple::new(py, known.dims.iter().map(|dim| dim.known()))?;
            described.set_item(&port.name, (shape, to_numpy_dtype(py, known.dtype)?))?;
        }
        Ok(described)
    }
}

#[pymethods]
impl Plan {
    fn __traverse__(&self, visit: PyVisit) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.operators.0)
    }

    /// Bytes of scratch memory for each stream.
    #[getter]
    fn stream_sizes(&self) -> Vec<usize> {
        self.plan.layout().stream_sizes.clone()
    }

    #[getter]
    fn stream_offsets(&self) -> Vec<usize> {
        self.plan.layout().stream_offsets.clone()
    }

    #[getter]
    fn intermediate_size(&self) -> usize {
        self.plan.layout().intermediate_size
    }

    /// The most intermediate bytes alive at once. No packing can use fewer.
    #[getter]
    fn lower_bound(&self) -> usize {
        self.plan.layout().lower_bound
    }

    /// Bytes of launch parameters. The plan owns them; they are not in the workspace.
    #[getter]
    fn tiling_size(&self) -> usize {
        self.plan.tiling_size()
    }

    /// Bytes of all the tasks' argument tables.
    #[getter]
    fn args_size(&self) -> usize {
        self.plan.args_size()
    }

    /// The name, logical address and size of each region that the arguments point into.
    #[getter]
    fn regions(&self) -> Result<Vec<(String, usize, usize)>> {
        let (space, regions) = (self.plan.address_space()?, &self.plan.program().regions);
        let row = |(&(region, size), range): (&_, &Range<usize>)| {
            (self.plan.region_name(region), range.start, size)
        };
        Ok(regions.iter().zip(space.regions()).map(row).collect())
    }

    /// Write the argument tables, with logical addresses, to the front of an array.
    fn write_args(&self, buffer: &Object) -> Result<()> {
        fill(buffer, |bytes| self.plan.write_args(bytes, None))
    }

    /// Write the tiling bytes to the front of an array.
    fn write_tiling(&self, buffer: &Object) -> Result<()> {
        fill(buffer, |bytes| self.plan.write_tiling(bytes))
    }

    #[getter]
    fn workspace_size(&self) -> usize {
        self.plan.layout().workspace_size
    }

    /// The shape and dtype of each input.
    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.describe(py, self.plan.graph().inputs())
    }

    /// The shape and dtype of each output. A length that depends on data is `None`.
    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.describe(py, self.plan.graph().outputs())
    }

    #[getter]
    fn tasks(&self, py: Python) -> PyResult<&Py<PyTuple>> {
        self.tasks.get_or_try_init(py, || {
            let task = |(index, args)| Task { plan: self.plan.clone(), index, args };
            PyTuple::new(py, self.plan.args_ranges().enumerate().map(task).collect::<Vec<_>>())
                .map(Bound::unbind)
        })
    }

    /// Each wait between streams, as the indices of the waiting and the awaited task.
    #[getter]
    fn waits(&self) -> Vec<(usize, usize)> {
        let tasks = self.plan.program().tasks.iter().enumerate();
        tasks
            .flat_map(|(index, task)| task.waits.iter().map(move |&awaited| (index, awaited)))
            .collect()
    }

    /// Each point at which the host waits for the device inside a run, with its cause.
    #[getter]
    fn host_syncs(&self) -> Vec<String> {
        self.plan.host_syncs()
    }

    /// Describe the memory, its lower bound, and every task with its waits and arguments.
    fn explain(&self, py: Python) -> String {
        py.detach(|| self.plan.explain(ar_observe::dump::full_bytes(&self.plan)))
    }

    /// Run the verifier. Leaving out one of `waits` raises the race that it prevents.
    #[pyo3(signature = (*, without_wait=None))]
    fn verify(&self, py: Python, without_wait: Option<&Object>) -> Result<()> {
        let wait = without_wait
            .map(|wait| extract(wait, "without_wait", "one of plan.waits"))
            .transpose()?;
        Ok(py.detach(|| self.plan.verify(wait))?)
    }

    /// Check the tensors and resolve their addresses, launching nothing. Input arrays are copied.
    #[pyo3(signature = (inputs=None, /, *, outputs=None, workspace=None, **named))]
    fn bind<'py>(
        &self,
        py: Python<'py>,
        inputs: Option<&Object<'py>>,
        outputs: Option<&Object<'py>>,
        workspace: Option<&Object<'py>>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<Binding> {
        self.bound(py, [inputs, outputs, workspace], named, Arrays::Copied)
    }

    /// Run, wait, and return the outputs by name.
    #[pyo3(signature = (inputs=None, /, *, outputs=None, workspace=None, **named))]
    fn execute<'py>(
        &self,
        py: Python<'py>,
        inputs: Option<&Object<'py>>,
        outputs: Option<&Object<'py>>,
        workspace: Option<&Object<'py>>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<Bound<'py, PyDict>> {
        self.bound(py, [inputs, outputs, workspace], named, Arrays::Borrowed)?.execute_once(py)
    }

    /// Start a run and return its handle. Input arrays are copied first.
    #[pyo3(signature = (inputs=None, /, *, outputs=None, workspace=None, **named))]
    fn submit<'py>(
        &self,
        py: Python<'py>,
        inputs: Option<&Object<'py>>,
        outputs: Option<&Object<'py>>,
        workspace: Option<&Object<'py>>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<Run> {
        self.bind(py, inputs, outputs, workspace, named)?.submit(py)
    }

    fn __repr__(&self) -> String {
        let (name, tasks) = (self.runner.name(), self.plan.program().tasks.len());
        format!("<Plan of {name}: {tasks} tasks, {} bytes of workspace>", self.workspace_size())
    }
}

/// One launch of a plan. A node has one task or several.
#[pyclass(frozen, module = "ascend_runner")]
pub struct Task {
    plan: Arc<ar_runtime::Plan>,
    index: usize,
    args: Range<usize>,
}

impl Task {
    fn task(&self) -> &program::Task {
        &self.plan.program().tasks[self.index]
    }
}

#[pymethods]
impl Task {
    /// GE's one-line description of the operation and its tensors.
    #[getter]
    fn info(&self) -> String {
        self.plan.task_info(self.index)
    }

    /// The node's name, such as `LinearOperation_0_1_2`.
    #[getter]
    fn name(&self) -> String {
        self.plan.task_name(self.index)
    }

    /// The node's folder in a dump.
    #[getter]
    fn path(&self) -> String {
        self.plan.task_path(self.index)
    }

    /// The file and line that made the node.
    #[getter]
    fn source(&self) -> String {
        self.plan.graph().nodes()[self.task().node].source.to_string()
    }

    #[getter]
    fn stream(&self) -> usize {
        self.task().stream
    }

    /// The tasks on other streams that this one waits for.
    #[getter]
    fn waits(&self) -> Vec<usize> {
        self.task().waits.clone()
    }

    /// The argument table: role, region, offset and size in bytes.
    #[getter]
    fn args(&self) -> Vec<(&'static str, String, usize, usize)> {
        let program = self.plan.program();
        let row = |arg: &program::Arg| {
            let role = match arg.role {
                program::Role::Input => "input",
                program::Role::Output => "output",
                program::Role::Scratch => "scratch",
                program::Role::Tiling => "tiling",
                program::Role::Observed => return None,
            };
            let region = program.regions[arg.region].0;
            let offset =
                if let program::Region::Tiling(offset) = region { offset } else { arg.offset };
            Some((role, self.plan.region_name(region), offset, arg.len))
        };
        program.args_of(self.index).iter().filter_map(row).collect()
    }

    /// Where its table is among the bytes that `write_args` gives.
    #[getter]
    fn args_slice<'py>(&self, py: Python<'py>) -> Bound<'py, PySlice> {
        PySlice::new(py, self.args.start as isize, self.args.end as isize, 1)
    }

    /// How many blocks a user's kernel runs on.
    #[getter]
    fn block_dim(&self) -> Option<u32> {
        self.plan.launch_of(self.index).map(|launch| launch.block_dim)
    }

    fn __repr__(&self) -> String {
        format!("<Task {} on stream {}: {}>", self.name(), self.stream(), self.info())
    }
}
