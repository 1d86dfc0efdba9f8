//! NumPy arrays, in and out, with no copy where none is needed.

use std::any::Any;
use std::sync::Arc;
use std::{ptr, slice};

use ar_core::device::Device;
use ar_core::{DType, Error, Format, HostBuffer, Memory, TensorDesc, ensure};
use ar_runtime::Tensor;
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::arguments::{Object, unexpected};
use crate::error::Result;

/// Filled on first use, because the types that NumPy lacks need a slow import.
static DESCRIPTORS: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] =
    [const { PyOnceLock::new() }; DType::ALL.len()];

fn as_dtype<'py>(
    py: Python<'py>,
    given: impl IntoPyObject<'py>,
) -> PyResult<Bound<'py, PyArrayDescr>> {
    Ok(py.import("ascend_runner._arrays")?.call_method1("as_dtype", (given,))?.cast_into()?)
}

pub fn to_numpy_dtype(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    let find = || as_dtype(py, dtype.name()).map(Bound::unbind);
    Ok(DESCRIPTORS[dtype as usize].get_or_try_init(py, find)?.bind(py).clone())
}

pub fn from_numpy_dtype(given: &Bound<PyArrayDescr>) -> Result<DType> {
    let py = given.py();
    let is_given = |known: &PyOnceLock<Py<PyArrayDescr>>| {
        known.get(py).is_some_and(|known| known.bind(py).num() == given.num())
    };
    if let Some(index) = DESCRIPTORS.iter().position(is_given) {
        return Ok(DType::ALL[index]);
    }
    let dtype = given.getattr("name")?.extract::<String>()?.parse()?;
    to_numpy_dtype(py, dtype)?;
    Ok(dtype)
}

/// A dtype as users write it.
pub fn dtype_named(given: &Object) -> Result<DType> {
    from_numpy_dtype(&as_dtype(given.py(), given)?)
}

/// Row-major, aligned host memory that a Python object owns.
pub struct HostArray {
    pub desc: TensorDesc,
    memory: Memory,
}

impl HostArray {
    /// # Safety
    ///
    /// `desc.bytes()` bytes at `address` stay valid, and writable if so marked, while `owner` lives.
    pub unsafe fn new(desc: TensorDesc, address: usize, writable: bool, owner: Py<PyAny>) -> Self {
        // SAFETY: the caller's promise. If the last reference is dropped without the GIL, PyO3
        // defers the release, so no thread of ours ever waits for the interpreter.
        let memory = unsafe { Memory::new(address, desc.bytes(), writable, Box::new(owner)) };
        Self { desc, memory }
    }

    /// The array's own memory, or `None` if it is strided, misaligned or byte-swapped.
    fn view_of(array: &Bound<PyUntypedArray>) -> Result<Option<Self>> {
        let dtype = array.dtype();
        if !array.is_c_contiguous()
            || !array.is_aligned()
            || dtype.is_native_byteorder() == Some(false)
        {
            return Ok(None);
        }
        let desc = TensorDesc::new(from_numpy_dtype(&dtype)?, array.shape())?;
        // SAFETY: these are the fields of a live array, whose memory lasts while it is referenced.
        Ok(Some(unsafe {
            let fields = &(*array.as_array_ptr()).fields;
            let writable = fields.flags & NPY_ARRAY_WRITEABLE != 0;
            Self::new(desc, fields.data as usize, writable, array.clone().into_any().unbind())
        }))
    }

    /// The memory of a NumPy array or a DLPack tensor itself, for sharing or for writing to.
    pub fn shared(given: &Object) -> Result<Self> {
        if let Ok(array) = given.cast::<PyUntypedArray>() {
            if !given.is_exact_instance_of::<PyUntypedArray>() {
                given
                    .py()
                    .import("ascend_runner._arrays")?
                    .call_method1("refuse_masks", (given,))?;
            }
            let refusal =
                || Error::new("the array must be C-contiguous, aligned and in native byte order");
            return Ok(Self::view_of(array)?.ok_or_else(refusal)?);
        }
        if !given.hasattr("__dlpack__")? {
            return Err(unexpected(given, "tensor", "an array or an object with __dlpack__").into());
        }
        ensure!(
            !(given.hasattr("is_neg")? && given.call_method0("is_neg")?.is_truthy()?),
            "given a tensor whose negation is pending, so its memory holds the opposite values; \
             use its resolve_neg()"
        );
        let (desc, address, is_writable, owner) = crate::dlpack::import(given)?;
        // SAFETY: the owner holds the producer's tensor, which is so described, until it is dropped.
        Ok(unsafe { Self::new(desc, address, is_writable, owner) })
    }

    /// Whether it is bool with a byte other than 0 and 1, as a view of integers may be.
    pub fn has_other_truths(&self, py: Python) -> bool {
        self.desc.dtype() == DType::Bool && py.detach(|| has_other_truths(self.bytes()))
    }

    /// The values of anything array-like. Python numbers and lists take the `expected` dtype.
    pub fn read(given: &Object, expected: Option<DType>) -> Result<Self> {
        let (py, array) = (given.py(), Self::read_bytes(given, expected)?);
        if !array.has_other_truths(py) {
            return Ok(array);
        }
        // NumPy takes any byte but 0 for true. Kernels know only 1.
        let mut bytes = py.detach(|| HostBuffer::copy_of(array.bytes()))?;
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        Ok(Self { desc: array.desc, memory: bytes.into() })
    }

    /// As [`Self::read`], but every byte stays as it is.
    pub fn read_bytes(given: &Object, expected: Option<DType>) -> Result<Self> {
        let py = given.py();
        if let Ok(array) = given.cast_exact::<PyUntypedArray>()
            && let Some(view) = Self::view_of(array)?
        {
            return Ok(view);
        }
        if given.is_instance_of::<PyUntypedArray>() {
            // NumPy is about to read it.
            let bounds =
                py.import("numpy.lib.array_utils")?.call_method1("byte_bounds", (given,))?;
            let (start, end) = bounds.extract()?;
            py.detach(|| ar_runtime::await_writes(start..end));
        }
        let expected = expected.map(|dtype| to_numpy_dtype(py, dtype)).transpose()?;
        let convert = py.import("ascend_runner._arrays")?.getattr("as_contiguous")?;
        Self::shared(&convert.call1((given, expected))?)
    }

    /// Lets `fill` write the array's bytes, once no run is using them.
    pub fn fill(self, fill: impl FnOnce(&mut [u8]) -> ar_core::Result<()>) -> ar_core::Result<()> {
        let mut bytes = HostBuffer::copy_of(self.bytes())?;
        fill(&mut bytes)?;
        self.share_with(crate::device::cpu())?.write(&bytes)
    }

    /// Waits for any run that writes the array, so call it without the GIL.
    pub fn bytes(&self) -> &[u8] {
        ar_runtime::await_writes(self.memory.address()..self.memory.address() + self.desc.bytes());
        match self.desc.bytes() {
            0 => &[],
            // SAFETY: see `new`. As with NumPy's own functions, a thread that writes to the array
            // meanwhile gets a mixture of values; we only copy them.
            len => unsafe { slice::from_raw_parts(self.memory.address() as *const u8, len) },
        }
    }

    pub fn share_with(self, device: &Arc<dyn Device>) -> ar_core::Result<Tensor> {
        Tensor::over_host(device, self.desc, self.memory)
    }

    pub fn copy_to(&self, device: &Arc<dyn Device>) -> ar_core::Result<Tensor> {
        Tensor::from_bytes(device, self.desc, self.bytes())
    }
}

fn has_other_truths(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) > 1
}

/// Keeps the memory under an array alive.
#[pyclass(frozen, module = "ascend_runner._native")]
struct Owner(Box<dyn Any + Send + Sync>);

/// # Safety
///
/// `desc.bytes()` host bytes at `address` stay valid, and writable if so marked, while `owner` lives.
unsafe fn array_over<'py>(
    py: Python<'py>,
    desc: &TensorDesc,
    address: usize,
    writable: bool,
    owner: Box<dyn Any + Send + Sync>,
) -> Result<Object<'py>> {
    let (dtype, owner) = (to_numpy_dtype(py, desc.dtype())?, Bound::new(py, Owner(owner))?);
    // SAFETY: NumPy only reads the lengths, which fit in `npy_intp`. It takes over the references
    // to the dtype and to the owner, which then keeps the data alive for as long as the array.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.into_dtype_ptr(),
            desc.shape().len() as _,
            desc.shape().as_ptr() as *mut npy_intp,
            ptr::null_mut(),
            address as _,
            if writable { NPY_ARRAY_WRITEABLE } else { 0 },
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr());
        Ok(array)
    }
}

/// # Safety
///
/// `memory` is the host's, and if `writable` it may be written.
pub unsafe fn view_of_memory<'py>(
    py: Python<'py>,
    desc: &TensorDesc,
    memory: Arc<Memory>,
    writable: bool,
) -> Result<Object<'py>> {
    ensure!(memory.size() >= desc.bytes(), "{} bytes are not a {desc}", memory.size());
    // SAFETY: the caller's promise, and the size was just checked.
    unsafe { array_over(py, desc, memory.address(), writable, Box::new(memory)) }
}

/// A copy that can never be written, and that graphs therefore share as a constant.
#[pyfunction]
pub fn frozen<'py>(value: &Object<'py>) -> Result<Object<'py>> {
    let (py, array) = (value.py(), HostArray::read(value, None)?);
    let bytes = Arc::new(py.detach(|| HostBuffer::copy_of(array.bytes()))?);
    // SAFETY: the owner holds that many bytes, which nothing writes.
    unsafe { array_over(py, &array.desc, bytes.as_ptr() as usize, false, Box::new(bytes)) }
}

/// The bytes under an array, if it is all of one that `frozen` made, in any shape.
pub fn frozen_bytes(value: &Object, array: &HostArray) -> Option<Arc<HostBuffer>> {
    let bases = std::iter::successors(Some(value.clone()), |x| {
        x.cast_exact::<PyUntypedArray>().ok()?.getattr("base").ok()
    });
    let owner = bases.last()?.cast_into::<Owner>().ok()?;
    let bytes = owner.get().0.downcast_ref::<Arc<HostBuffer>>()?;
    (bytes.as_ptr() as usize == array.memory.address() && bytes.len() == array.desc.bytes())
        .then(|| bytes.clone())
}

/// An array with unspecified contents, as `numpy.empty` makes.
pub fn new_array<'py>(py: Python<'py>, desc: &TensorDesc) -> Result<Object<'py>> {
    let (rank, lengths) = (desc.shape().len() as _, desc.shape().as_ptr() as *mut npy_intp);
    let dtype = to_numpy_dtype(py, desc.dtype())?.into_dtype_ptr();
    // SAFETY: NumPy only reads the lengths, which fit in `npy_intp`, and takes over the dtype.
    Ok(unsafe {
        Bound::from_owned_ptr_or_err(py, PY_ARRAY_API.PyArray_Empty(py, rank, lengths, dtype, 0))
    }?)
}

/// Where an array's elements are, if it is a plain one that is laid out exactly as `desc`.
pub fn address_if_matching(given: &Object, desc: &TensorDesc, writable: bool) -> Option<usize> {
    let array = given.cast_exact::<PyUntypedArray>().ok()?;
    let dtype = DESCRIPTORS[desc.dtype() as usize].get(given.py())?.bind(given.py());
    // SAFETY: these are the fields of a live array.
    let fields = unsafe { &(*array.as_array_ptr()).fields };
    let matches = (fields.descr == dtype.as_dtype_ptr() || array.dtype().is_equiv_to(dtype))
        && array.shape() == desc.shape()
        && desc.format() == Format::ND
        && array.is_c_contiguous()
        && array.is_aligned()
        && (!writable || fields.flags & NPY_ARRAY_WRITEABLE != 0);
    // SAFETY: a matching array has that many bytes, which last while it is referenced.
    let bytes = || unsafe { slice::from_raw_parts(fields.data.cast::<u8>(), desc.bytes()) };
    let is_read_as_bool = matches && !writable && desc.dtype() == DType::Bool && desc.bytes() > 0;
    (matches && !(is_read_as_bool && has_other_truths(bytes()))).then_some(fields.data as usize)
}

pub fn array_of<'py>(py: Python<'py>, desc: &TensorDesc, bytes: HostBuffer) -> Result<Object<'py>> {
    ensure!(bytes.len() == desc.bytes(), "{} bytes are not a {desc}", bytes.len());
    let memory = Memory::from(bytes);
    // SAFETY: `memory` owns that many bytes of the host's.
    unsafe { array_over(py, desc, memory.address(), true, Box::new(memory)) }
}

/// Waits for the tensor's contents, and copies them.
pub fn copy_to_numpy<'py>(py: Python<'py>, tensor: &Tensor) -> Result<Object<'py>> {
    array_of(py, tensor.desc(), py.detach(|| tensor.read())?)
}

/// Hands over a finished output that no later run will use, with no copy if it is on the host.
pub fn into_numpy<'py>(py: Python<'py>, tensor: &Tensor) -> Result<Object<'py>> {
    if !tensor.device().shares_host_memory() || !tensor.is_writable() {
        return copy_to_numpy(py, tensor);
    }
    // SAFETY: the clone keeps the tensor's memory alive, and it is writable and the host's.
    unsafe { array_over(py, tensor.desc(), tensor.address(), true, Box::new(tensor.clone())) }
}

/// Lets `write` change the bytes of a caller's array or other buffer, such as a `bytearray`.
pub fn fill(
    buffer: &Object,
    write: impl FnOnce(&mut [u8]) -> ar_core::Result<()> + Send,
) -> Result<()> {
    let py = buffer.py();
    let holds_objects =
        buffer.cast::<PyUntypedArray>().is_ok_and(|array| array.dtype().has_object());
    ar_core::ensure!(!holds_objects, "buffer: given an array of objects, expected one of numbers");
    let as_array = || py.import("numpy")?.call_method1("frombuffer", (buffer, "uint8"));
    let array = as_array()
        .map_err(|_| unexpected(buffer, "buffer", "a bytearray or a contiguous array"))?;
    let array = HostArray::shared(&array)?;
    Ok(py.detach(|| array.fill(write))?)
}
