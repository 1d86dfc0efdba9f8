use std::sync::Arc;

use ar_core::device::Device;
use ar_core::{DType, TensorDesc, ensure};
use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::arguments::{self, Object, format_named};
use crate::array::{HostArray, copy_to_numpy, dtype_named, to_numpy_dtype};
use crate::error::Result;
use crate::{device, dlpack};

/// A tensor in a device's memory, where it stays between runs.
#[pyclass(frozen, module = "ascend_runner")]
pub struct Tensor(pub ar_runtime::Tensor);

#[pymethods]
impl Tensor {
    /// The stored shape.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.desc().shape())
    }

    /// The shape before blocking and padding, if it is known.
    #[getter]
    fn logical_shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.0.desc().logical_shape().map(|shape| PyTuple::new(py, shape)).transpose()
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        to_numpy_dtype(py, self.0.desc().dtype())
    }

    #[getter]
    fn format(&self) -> String {
        self.0.desc().format().to_string()
    }

    #[getter]
    fn device(&self) -> &str {
        if self.0.is_pinned() { "cpu" } else { self.0.device().name() }
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.desc().bytes()
    }

    /// Where the tensor is in its device's memory.
    #[getter]
    fn address(&self) -> usize {
        self.0.address()
    }

    /// Wait for the run that writes this tensor, and return a copy.
    fn numpy<'py>(&self, py: Python<'py>) -> Result<Object<'py>> {
        copy_to_numpy(py, &self.0)
    }

    /// Wait for the runs that use this tensor, and overwrite it.
    fn copy_from(&self, value: &Object) -> Result<()> {
        let own = self.0.desc();
        let array = HostArray::read(value, Some(own.dtype()))?;
        // An array has no format of its own, so it is taken to be in this tensor's.
        let given = value
            .cast::<Self>()
            .map_or(array.desc.in_format(own.format(), None), |other| *other.get().0.desc());
        ensure!(
            (given.dtype(), given.format(), given.shape())
                == (own.dtype(), own.format(), own.shape()),
            "copy_from: given {given}, expected {own}"
        );
        Ok(value.py().detach(|| self.0.write(array.bytes()))?)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Object<'py>>,
        copy: Option<bool>,
    ) -> Result<Object<'py>> {
        ensure!(copy != Some(false), "this makes a copy; numpy.from_dlpack shares the memory");
        let array = self.numpy(py)?;
        Ok(dtype.map_or(Ok(array.clone()), |dtype| array.call_method1("astype", (dtype,)))?)
    }

    /// Wait for the runs that use this tensor, and share its memory.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Object<'py>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        // No stream of the consumer's can be ahead of data that has been waited for.
        drop(stream);
        let (own, host) = (self.__dlpack_device__(), (dlpack::DEVICE_CPU, 0));
        let wanted = dl_device.unwrap_or(own);
        ensure!(
            wanted == own || (wanted == host && copy != Some(false)),
            "the tensor is on DLPack device {own:?}"
        );
        let tensor = py.detach(|| {
            if wanted == own && copy != Some(true) {
                return self.0.synchronize().map(|()| self.0.clone());
            }
            let device = if wanted == own { self.0.device() } else { device::cpu() };
            ar_runtime::Tensor::from_bytes(device, *self.0.desc(), &self.0.read()?)
        })?;
        dlpack::export(py, tensor, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_of(&self.0)
    }

    fn __repr__(&self) -> String {
        format!("<Tensor {} on {}>", self.0.desc(), self.device())
    }
}

/// Copy an array to a device. `format` declares how its elements are already laid out.
#[pyfunction]
#[pyo3(signature = (value, device=None, *, format=None, logical_shape=None))]
pub fn tensor(
    value: &Object,
    device: Option<&Object>,
    format: Option<&Object>,
    logical_shape: Option<&Object>,
) -> Result<Tensor> {
    let (device, mut array) = (device::open(device)?, HostArray::read(value, None)?);
    if let Ok(source) = value.cast::<Tensor>() {
        array.desc = *source.get().0.desc();
    }
    let logical_shape =
        logical_shape.map(|shape| arguments::shape(shape, "logical_shape")).transpose()?;
    if let Some(format) = format {
        array.desc = array.desc.in_format(format_named(format)?, logical_shape);
    }
    if let Some(shape) = logical_shape {
        ar_core::layout::Layout::of(&array.desc, Some(&shape))?;
    }
    Ok(Tensor(value.py().detach(|| array.copy_to(&device))?))
}

/// Copy all of `source` to the front of `target`. Each is a `Tensor` or an array.
#[pyfunction]
pub fn copy(source: &Object, target: &Object) -> Result<()> {
    let py = source.py();
    let target = writable(target, device::cpu()).map_err(|e| e.within(py, "into"))?;
    let source = Arrays::Borrowed.to_tensor(source, target.desc().dtype(), device::cpu())?;
    Ok(py.detach(|| target.copy_from(&source))?)
}

/// Allocate a tensor with unspecified contents, for use as an output or a workspace.
#[pyfunction]
#[pyo3(signature = (shape, dtype, device=None))]
pub fn empty(shape: &Object, dtype: &Object, device: Option<&Object>) -> Result<Tensor> {
    let desc = TensorDesc::new(dtype_named(dtype)?, &arguments::shape(shape, "shape")?)?;
    let device = device::open(device)?;
    Ok(Tensor(shape.py().detach(|| ar_runtime::Tensor::empty(&device, desc))?))
}

/// Share the memory of a contiguous array or tensor of another library, with no copy.
#[pyfunction]
pub fn from_dlpack(value: &Object) -> Result<Tensor> {
    if let Ok(own) = value.cast::<Tensor>() {
        return Ok(Tensor(own.get().0.clone()));
    }
    let array = HostArray::shared(value)?;
    ensure!(
        !array.has_other_truths(value.py()),
        "given bool bytes other than 0 and 1, which cannot be shared; ar.tensor copies them as true"
    );
    Ok(Tensor(array.share_with(device::cpu())?))
}

/// What becomes of host arrays that are given as inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrays {
    /// Used in place where the device can, because the call returns only after the run.
    Borrowed,
    /// Copied, because the caller may change them while the run is queued.
    Copied,
}

impl Arrays {
    pub fn to_tensor(
        self,
        given: &Object,
        dtype: DType,
        device: &Arc<dyn Device>,
    ) -> Result<ar_runtime::Tensor> {
        if let Ok(tensor) = given.cast::<Tensor>() {
            return Ok(tensor.get().0.clone());
        }
        let array = HostArray::read(given, Some(dtype))?;
        Ok(match self {
            Self::Borrowed if device.shares_host_memory() => array.share_with(device)?,
            _ => given.py().detach(|| array.copy_to(device))?,
        })
    }
}

/// The caller's own memory, which a run writes to.
pub fn writable(given: &Object, device: &Arc<dyn Device>) -> Result<ar_runtime::Tensor> {
    match given.cast::<Tensor>() {
        Ok(tensor) => Ok(tensor.get().0.clone()),
        Err(_) => Ok(HostArray::shared(given)?.share_with(device)?),
    }
}
