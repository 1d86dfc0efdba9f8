//! One aclnn call: its description in a plan, and its two phases.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use ar_acl_sys::*;
use ar_core::{DType, Format, Shape};

use crate::acl::context::{Context, Current};
use crate::acl::handles::Stream;
use crate::acl::status::{AclResult, Status, acl, check};

/// Elements of one of a task's tensors. Lengths, strides and the offset count elements.
#[derive(Clone, Debug)]
pub(crate) struct View {
    /// The tensor's place in the task's argument table.
    pub slot: usize,
    pub dtype: DType,
    pub format: Format,
    pub dims: Shape,
    pub strides: Shape,
    pub offset: usize,
    pub storage: Shape,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Scalar {
    Int(i64),
    Float(f64),
}

/// One parameter of a call, whose tensors are `T`s.
#[derive(Clone, Debug)]
pub(crate) enum Param<T = View> {
    /// `None` leaves out an optional one.
    Tensor(Option<Box<T>>),
    /// An empty one leaves out an optional list.
    Tensors(Vec<T>),
    Scalar(Scalar),
    /// An empty one leaves out an optional array.
    Ints(Vec<i64>),
    Text(&'static CStr),
    DType(DType),
    Int(i64),
    Int8(i8),
    Int32(i32),
    Bool(bool),
    Double(f64),
}

impl<T> Param<T> {
    pub fn tensors(&self) -> &[T] {
        match self {
            Self::Tensor(Some(one)) => std::slice::from_ref(one),
            Self::Tensors(all) => all,
            _ => &[],
        }
    }

    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> Param<U> {
        match self {
            Self::Tensor(one) => Param::Tensor(one.map(|one| Box::new(change(*one)))),
            Self::Tensors(all) => Param::Tensors(all.into_iter().map(change).collect()),
            Self::Scalar(value) => Param::Scalar(value),
            Self::Ints(values) => Param::Ints(values),
            Self::Text(text) => Param::Text(text),
            Self::DType(dtype) => Param::DType(dtype),
            Self::Int(value) => Param::Int(value),
            Self::Int8(value) => Param::Int8(value),
            Self::Int32(value) => Param::Int32(value),
            Self::Bool(value) => Param::Bool(value),
            Self::Double(value) => Param::Double(value),
        }
    }
}

pub(crate) struct Call {
    pub operator: Operator,
    pub phases: Phases,
    pub params: Vec<Param>,
}

/// A call after its first phase: the executor, and the descriptors that it refers to.
pub(crate) struct Prepared {
    context: Arc<Context>,
    arguments: Vec<Argument>,
    /// The address that each tensor's descriptor holds.
    addresses: Vec<usize>,
    /// Null once a single-use executor has been run, which frees it.
    executor: *mut aclOpExecutor,
    is_repeatable: bool,
    pub workspace_size: usize,
}

// SAFETY: descriptors and executors are plain host objects, tied to no thread.
unsafe impl Send for Prepared {}

fn as_i64(values: &Shape) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

impl Call {
    fn views(&self) -> impl Iterator<Item = &View> {
        self.params.iter().flat_map(Param::tensors)
    }

    /// How a list or a null tensor counts among an executor's indices is not documented.
    fn can_be_rebound(&self) -> bool {
        !self.params.iter().any(|param| matches!(param, Param::Tensors(_) | Param::Tensor(None)))
    }

    /// The first phase, which checks the operands and plans on the host. It touches no tensor.
    pub fn prepare(
        &self,
        cx: &Current,
        address_of: impl Fn(usize) -> usize,
    ) -> AclResult<Prepared> {
        let mut prepared = Prepared {
            context: cx.context.clone(),
            arguments: Vec::with_capacity(self.params.len()),
            addresses: self.views().map(|view| address_of(view.slot)).collect(),
            executor: ptr::null_mut(),
            is_repeatable: false,
            workspace_size: 0,
        };
        for (param, &kind) in self.params.iter().zip(self.operator.params()) {
            prepared.arguments.push(describe(cx.functions, param, kind, &address_of)?);
        }
        let (mut size, mut executor) = (0, ptr::null_mut());
        // SAFETY: the descriptors were just made, and `cx` is current.
        let code = unsafe { self.phases.plan(&prepared.arguments, &mut size, &mut executor) };
        check(cx.functions, self.operator.signature().name, code)?;
        (prepared.executor, prepared.workspace_size) = (executor, size as usize);
        Ok(prepared)
    }
}

fn made<T>(functions: &Functions, call: &'static str, raw: *mut T) -> AclResult<*mut T> {
    if raw.is_null() { Err(Status::new(functions, call, None)) } else { Ok(raw) }
}

fn describe_tensor(
    functions: &Functions,
    view: &View,
    address: usize,
) -> AclResult<*mut aclTensor> {
    let [dims, strides, storage] = [&view.dims, &view.strides, &view.storage].map(as_i64);
    // SAFETY: the arrays have the lengths given, and are copied. The data is not touched.
    let raw = unsafe {
        (functions.aclCreateTensor)(
            dims.as_ptr(),
            dims.len() as u64,
            view.dtype.code(),
            strides.as_ptr(),
            view.offset as i64,
            view.format.0,
            storage.as_ptr(),
            storage.len() as u64,
            address as _,
        )
    };
    made(functions, "aclCreateTensor", raw)
}

fn describe_list(
    functions: &Functions,
    views: &[View],
    address_of: impl Fn(usize) -> usize,
) -> AclResult<*mut aclTensorList> {
    let mut members = Vec::with_capacity(views.len());
    let all = views.iter().try_for_each(|view| {
        describe_tensor(functions, view, address_of(view.slot))
            .map(|raw| members.push(raw.cast_const()))
    });
    // SAFETY: the array has the length given, and is copied. The list owns the tensors from here on.
    let create =
        || unsafe { (functions.aclCreateTensorList)(members.as_ptr(), members.len() as u64) };
    all.and_then(|()| made(functions, "aclCreateTensorList", create())).inspect_err(|_| {
        // SAFETY: with no list, they are still ours.
        members.iter().for_each(|&raw| drop(unsafe { acl!(functions, aclDestroyTensor(raw)) }));
    })
}

fn describe(
    functions: &Functions,
    param: &Param,
    kind: ParamKind,
    address_of: impl Fn(usize) -> usize,
) -> AclResult<Argument> {
    Ok(match param {
        Param::Tensor(view) => {
            let described =
                view.as_ref().map(|x| describe_tensor(functions, x, address_of(x.slot)));
            let raw = described.transpose()?.unwrap_or(ptr::null_mut());
            match kind {
                ParamKind::Out => Argument::Out(raw),
                ParamKind::InOut => Argument::InOut(raw),
                ParamKind::OptionalIn => Argument::OptionalIn(raw),
                ParamKind::OptionalOut => Argument::OptionalOut(raw),
                _ => Argument::In(raw),
            }
        }
        Param::Tensors(views) => {
            let raw = if views.is_empty() {
                ptr::null_mut()
            } else {
                describe_list(functions, views, address_of)?
            };
            match kind {
                ParamKind::OutList => Argument::OutList(raw),
                ParamKind::OptionalInList => Argument::OptionalInList(raw),
                ParamKind::OptionalOutList => Argument::OptionalOutList(raw),
                _ => Argument::InList(raw),
            }
        }
        Param::Scalar(scalar) => {
            let (mut bits, dtype) = match *scalar {
                Scalar::Int(value) => (value as u64, DType::I64),
                Scalar::Float(value) => (value.to_bits(), DType::F64),
            };
            // SAFETY: both types have eight bytes, which are copied.
            let raw = unsafe { (functions.aclCreateScalar)((&raw mut bits).cast(), dtype.code()) };
            Argument::Scalar(made(functions, "aclCreateScalar", raw)?)
        }
        Param::Ints(values) if values.is_empty() && kind.may_be_null() => {
            Argument::OptionalIntArray(ptr::null_mut())
        }
        Param::Text(text) => Argument::Text(text.as_ptr().cast_mut()),
        Param::Ints(values) => {
            // SAFETY: the array has the length given, and is copied.
            let raw =
                unsafe { (functions.aclCreateIntArray)(values.as_ptr(), values.len() as u64) };
            let raw = made(functions, "aclCreateIntArray", raw)?;
            if kind.may_be_null() {
                Argument::OptionalIntArray(raw)
            } else {
                Argument::IntArray(raw)
            }
        }
        Param::DType(dtype) => Argument::DataType(dtype.code()),
        Param::Int(value) => Argument::Int(*value),
        Param::Int8(value) => Argument::Int8(*value),
        Param::Int32(value) => Argument::Int32(*value),
        Param::Bool(value) => Argument::Bool(*value),
        Param::Double(value) => Argument::Double(*value),
    })
}

impl Prepared {
    /// Asks to keep the executor after its second phase. Operators may refuse, and none says which.
    pub fn make_repeatable(&mut self, cx: &Current, call: &Call) -> bool {
        let ask = cx.functions.aclSetTensorAddr.and(cx.functions.aclSetAclOpExecutorRepeatable);
        let ask = ask.filter(|_| call.can_be_rebound());
        // SAFETY: the executor comes straight from its first phase.
        self.is_repeatable = ask.is_some_and(|ask| unsafe { ask(self.executor) } == ACL_SUCCESS);
        self.is_repeatable
    }

    /// Points a repeatable executor of `call` at the tensors' new addresses.
    pub fn rebind(
        &mut self,
        cx: &Current,
        call: &Call,
        address_of: impl Fn(usize) -> usize,
    ) -> AclResult {
        let tensors = self.arguments.iter().filter_map(|argument| argument.tensor());
        // The index counts inputs and then outputs, which is the order of our operators' parameters.
        for (index, ((tensor, view), held)) in
            tensors.zip(call.views()).zip(&mut self.addresses).enumerate()
        {
            let address = address_of(view.slot);
            if address != *held {
                // SAFETY: the executor is repeatable, and was made with this very descriptor.
                unsafe {
                    acl!(cx.functions, optional aclSetTensorAddr(self.executor, index, tensor, address as _))
                }?;
                *held = address;
            }
        }
        Ok(())
    }

    /// The second phase, which queues the work.
    ///
    /// # Safety
    ///
    /// The tensors, and `room` bytes at `workspace`, stay valid until the stream has run it.
    pub unsafe fn launch(
        &mut self,
        cx: &Current,
        call: &Call,
        (workspace, room): (usize, usize),
        stream: &Stream,
    ) -> AclResult {
        let (name, size) = (call.operator.name(), self.workspace_size);
        if size > room {
            let message =
                format!("it now needs {size} bytes of workspace, but asked for {room} at setup");
            return Err(Status { call: name, code: None, message });
        }
        let executor = self.executor;
        if !self.is_repeatable {
            // The second phase frees it, even when it fails.
            self.executor = ptr::null_mut();
        }
        let workspace = if size == 0 { ptr::null_mut() } else { workspace as _ };
        // SAFETY: the executor is live, and the caller vouches for the memory.
        check(cx.functions, name, unsafe {
            (call.phases.second)(workspace, size as u64, executor, stream.raw())
        })
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        // SAFETY: each is ours and live. The executor refers to the descriptors, so it goes first.
        self.context.release(|functions| unsafe {
            if let Some(ask) = functions.aclSetAclOpExecutorRepeatable
                && !self.executor.is_null()
                && !self.is_repeatable
            {
                // The vendor allows destroying one only after this call, which it may refuse.
                ask(self.executor);
            }
            let executor = (!self.executor.is_null())
                .then(|| acl!(functions, aclDestroyAclOpExecutor(self.executor)));
            let destroy = |argument: &Argument| match *argument {
                Argument::Scalar(raw) => acl!(functions, aclDestroyScalar(raw)),
                Argument::IntArray(raw) | Argument::OptionalIntArray(raw) if !raw.is_null() => {
                    acl!(functions, aclDestroyIntArray(raw))
                }
                other => match (other.list(), other.tensor()) {
                    (Some(raw), _) if !raw.is_null() => acl!(functions, aclDestroyTensorList(raw)),
                    (_, Some(raw)) if !raw.is_null() => acl!(functions, aclDestroyTensor(raw)),
                    _ => Ok(()),
                },
            };
            // All are destroyed, and the first failure is kept.
            let outcomes: Vec<_> =
                executor.into_iter().chain(self.arguments.iter().map(destroy)).collect();
            outcomes.into_iter().collect()
        });
    }
}
