//! aclnn's descriptions of operands.

use std::ffi::c_void;
use std::{ptr, slice};

use ar_acl_sys::*;

use crate::objects::Descriptor;
use crate::operators::{Kind, View};
use crate::state::*;

/// # Safety
///
/// `start` is null or points to `count` numbers.
unsafe fn numbers(start: *const i64, count: u64) -> Vec<i64> {
    if start.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start, count as usize) }.to_vec()
}

fn invalid(message: &str) -> Refusal {
    refuse(ACLNN_ERR_PARAM_INVALID, message)
}

/// These return null when they fail.
fn describe<T>(name: &'static str, make: impl FnOnce() -> Outcome<Descriptor>) -> *mut T {
    let mut made = ptr::null_mut();
    call(name, |sim| {
        let (descriptor, handle) = (make()?, sim.new_handle());
        sim.descriptors.insert(handle, descriptor);
        made = handle as _;
        Ok(())
    });
    made
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateTensor(
    dims: *const i64,
    rank: u64,
    dtype: aclDataType,
    strides: *const i64,
    offset: i64,
    format: aclFormat,
    storage: *const i64,
    storage_rank: u64,
    data: *mut c_void,
) -> *mut aclTensor {
    describe("aclCreateTensor", || {
        // SAFETY: the caller passes arrays of these lengths.
        let lists = unsafe {
            [numbers(dims, rank), numbers(strides, rank), numbers(storage, storage_rank)]
        };
        if lists.iter().flatten().any(|&n| n < 0) || offset < 0 || lists[1].len() != lists[0].len()
        {
            return Err(invalid("lengths, strides and the offset must be given, and not negative"));
        }
        let [dims, strides, storage] =
            lists.map(|list| list.into_iter().map(|n| n as usize).collect::<Vec<_>>());
        let (kind, storage) = (Kind::from_code(dtype)?, storage.iter().product());
        let view = View {
            address: data as usize,
            kind,
            dims,
            strides,
            offset: offset as usize,
            storage,
            format: ar_core::Format(format),
        };
        let last = view
            .dims
            .iter()
            .zip(&view.strides)
            .map(|(length, stride)| length.saturating_sub(1) * stride);
        if view.len() > 0 && view.offset + last.sum::<usize>() >= view.storage {
            return Err(violation(ACLNN_ERR_PARAM_INVALID, "a view reaches past its storage"));
        }
        Ok(Descriptor::Tensor(view))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateScalar(value: *mut c_void, dtype: aclDataType) -> *mut aclScalar {
    describe("aclCreateScalar", || {
        let kind = Kind::from_code(dtype)?;
        if value.is_null() {
            return Err(invalid("a null pointer"));
        }
        // SAFETY: the caller passes one element of that type.
        Ok(Descriptor::Scalar(
            kind.decode(unsafe { slice::from_raw_parts(value.cast(), kind.size()) }),
        ))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateIntArray(values: *const i64, count: u64) -> *mut aclIntArray {
    // SAFETY: the caller passes an array of that length.
    describe("aclCreateIntArray", || Ok(Descriptor::Ints(unsafe { numbers(values, count) })))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateTensorList(
    tensors: *const *const aclTensor,
    count: u64,
) -> *mut aclTensorList {
    // SAFETY: the caller passes an array of that length, and a pointer is as long as an `i64`.
    let handles = unsafe { numbers(tensors.cast(), count) }.into_iter().map(|x| x as Handle);
    describe("aclCreateTensorList", || Ok(Descriptor::Tensors(handles.collect())))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclDestroyTensorList(list: *const aclTensorList) -> aclnnStatus {
    release("aclDestroyTensorList", |sim| match sim.descriptors.remove(&(list as Handle)) {
        Some(Descriptor::Tensors(members)) => members.iter().try_for_each(|x| {
            sim.descriptors.remove(x).map(drop).ok_or_else(|| stale("descriptor"))
        }),
        None if list.is_null() => Ok(()),
        _ => Err(stale("descriptor")),
    })
}

macro_rules! destructors {
    ($($name:ident($type:ty): $variant:ident;)+) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(descriptor: *const $type) -> aclnnStatus {
            release(stringify!($name), |sim| match sim.descriptors.remove(&(descriptor as Handle)) {
                Some(Descriptor::$variant(_)) => Ok(()),
                None if descriptor.is_null() => Ok(()),
                _ => Err(stale("descriptor")),
            })
        }
    )+};
}

destructors! {
    aclDestroyTensor(aclTensor): Tensor;
    aclDestroyScalar(aclScalar): Scalar;
    aclDestroyIntArray(aclIntArray): Ints;
}
