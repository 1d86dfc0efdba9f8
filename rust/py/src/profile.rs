use std::sync::Mutex;
use std::time::Instant;

use ar_core::graph::Child;
use ar_core::sync::lock;
use ar_core::{Error, TensorDesc};
use ar_observe::profile::TaskRecord;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::Result;

/// A profile in progress.
#[pyclass(frozen, module = "ascend_runner._native")]
pub struct Profile(Mutex<Option<ar_observe::profile::Profile>>, Instant);

fn tensors<'py>(py: Python<'py>, descs: &[TensorDesc]) -> PyResult<Bound<'py, PyTuple>> {
    let describe = |desc: &TensorDesc| {
        Ok((desc.dtype().name(), desc.format().to_string(), PyTuple::new(py, desc.shape())?))
    };
    PyTuple::new(py, descs.iter().map(describe).collect::<PyResult<Vec<_>>>()?)
}

impl Profile {
    fn fields<'py>(&self, py: Python<'py>, record: &TaskRecord) -> PyResult<Bound<'py, PyDict>> {
        let (TaskRecord { plan, times, .. }, fields) = (record, PyDict::new(py));
        let (task, (operator, [inputs, outputs])) =
            (&plan.program().tasks[times.task], plan.task_tensors(times.task));
        fields.set_item("name", plan.task_name(times.task))?;
        fields.set_item("path", plan.task_path(times.task))?;
        fields.set_item("node_type", plan.graph().kind_of(Child::Node(task.node)))?;
        fields.set_item("operator", operator)?;
        fields.set_item("task_type", times.kind)?;
        fields.set_item("device", &*record.device)?;
        fields.set_item("run", record.run)?;
        fields.set_item("stream", task.stream)?;
        fields.set_item("stream_id", times.stream_id)?;
        fields.set_item("task_id", times.task_id)?;
        fields.set_item("block_dim", times.block_dim)?;
        fields.set_item("inputs", tensors(py, &inputs)?)?;
        fields.set_item("outputs", tensors(py, &outputs)?)?;
        fields.set_item("start", (times.start - self.1).as_secs_f64())?;
        let phases = [times.awaiting, times.prepare, times.launch, times.compute, times.callback];
        fields.set_item("phases", phases.map(|time| time.as_secs_f64()))?;
        Ok(fields)
    }
}

#[pymethods]
impl Profile {
    #[new]
    fn new() -> Result<Self> {
        Ok(Self(Mutex::new(Some(ar_observe::profile::Profile::start()?)), Instant::now()))
    }

    /// The fields of each `TaskRecord`.
    fn finish<'py>(&self, py: Python<'py>) -> Result<Vec<Bound<'py, PyDict>>> {
        let profile = lock(&self.0).take().ok_or_else(|| Error::new("the profile has ended"))?;
        let records = py.detach(|| profile.finish())?;
        Ok(records.iter().map(|record| self.fields(py, record)).collect::<PyResult<_>>()?)
    }
}
