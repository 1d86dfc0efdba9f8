//! The runtime's functions, and those that describe aclnn's operands.

use std::ffi::{c_char, c_void};

use crate::*;

/// Calls `$then!` with every declaration: `required` ones, then `optional` ones, each of which has
/// the feature that its absence costs. A feature needs `all` of a group, or `any` one.
#[macro_export]
macro_rules! with_functions {
    ($then:ident) => {
        $then! {
            required {
                aclInit(configPath: *const c_char) -> aclError;
                aclGetRecentErrMsg() -> *const c_char;
                aclrtGetSocName() -> *const c_char;
                aclrtGetDeviceCount(count: *mut u32) -> aclError;
                aclrtCreateContext(context: *mut aclrtContext, deviceId: i32) -> aclError;
                aclrtDestroyContext(context: aclrtContext) -> aclError;
                aclrtSetCurrentContext(context: aclrtContext) -> aclError;
                aclrtGetCurrentContext(context: *mut aclrtContext) -> aclError;

                aclrtMalloc(devPtr: *mut *mut c_void, size: usize, policy: aclrtMemMallocPolicy) -> aclError;
                aclrtFree(devPtr: *mut c_void) -> aclError;
                aclrtMallocHost(hostPtr: *mut *mut c_void, size: usize) -> aclError;
                aclrtFreeHost(hostPtr: *mut c_void) -> aclError;
                aclrtMemcpy(
                    dst: *mut c_void, destMax: usize, src: *const c_void, count: usize,
                    kind: aclrtMemcpyKind
                ) -> aclError;
                aclrtMemcpyAsync(
                    dst: *mut c_void, destMax: usize, src: *const c_void, count: usize,
                    kind: aclrtMemcpyKind, stream: aclrtStream
                ) -> aclError;

                aclrtCreateStream(stream: *mut aclrtStream) -> aclError;
                aclrtDestroyStream(stream: aclrtStream) -> aclError;
                aclrtSynchronizeStream(stream: aclrtStream) -> aclError;
                aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError;
                aclrtCreateEventExWithFlag(event: *mut aclrtEvent, flag: u32) -> aclError;
                aclrtDestroyEvent(event: aclrtEvent) -> aclError;
                aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError;
                aclrtSynchronizeEvent(event: aclrtEvent) -> aclError;

                aclCreateTensor(
                    viewDims: *const i64, viewDimsNum: u64, dataType: aclDataType,
                    stride: *const i64, offset: i64, format: aclFormat, storageDims: *const i64,
                    storageDimsNum: u64, tensorData: *mut c_void
                ) -> *mut aclTensor;
                aclCreateScalar(value: *mut c_void, dataType: aclDataType) -> *mut aclScalar;
                aclCreateIntArray(value: *const i64, size: u64) -> *mut aclIntArray;
                aclDestroyTensor(tensor: *const aclTensor) -> aclnnStatus;
                aclDestroyScalar(scalar: *const aclScalar) -> aclnnStatus;
                aclCreateTensorList(value: *const *const aclTensor, size: u64) -> *mut aclTensorList;
                aclDestroyTensorList(array: *const aclTensorList) -> aclnnStatus;
                aclDestroyIntArray(array: *const aclIntArray) -> aclnnStatus;
                aclDestroyAclOpExecutor(executor: *mut aclOpExecutor) -> aclnnStatus;
            }
            optional {
                // Its own feature, since it also comes before destroying an executor that never ran.
                "executor reuse and the orderly release of unused ones" needs all {
                    aclSetAclOpExecutorRepeatable(executor: *mut aclOpExecutor) -> aclnnStatus;
                }
                "executor reuse" needs all {
                    aclSetTensorAddr(
                        executor: *mut aclOpExecutor, index: usize, tensor: *mut aclTensor,
                        addr: *mut c_void
                    ) -> aclnnStatus;
                }
                "capture and replay" needs all {
                    aclmdlRICaptureBegin(stream: aclrtStream, mode: aclmdlRICaptureMode) -> aclError;
                    aclmdlRICaptureEnd(stream: aclrtStream, modelRI: *mut aclmdlRI) -> aclError;
                    aclmdlRIExecuteAsync(modelRI: aclmdlRI, stream: aclrtStream) -> aclError;
                    aclmdlRIDestroy(modelRI: aclmdlRI) -> aclError;
                }
                "tracing a kernel fault to its node" needs any {
                    aclrtSetExceptionInfoCallback(callback: aclrtExceptionInfoCallback) -> aclError;
                    aclrtExceptionInfoCallbackRegister(callback: aclrtExceptionInfoCallback) -> aclError;
                }
                "tracing a kernel fault to its node" needs all {
                    aclrtGetDeviceIdFromExceptionInfo(info: *const aclrtExceptionInfo) -> u32;
                    aclrtGetStreamIdFromExceptionInfo(info: *const aclrtExceptionInfo) -> u32;
                    aclrtGetTaskIdFromExceptionInfo(info: *const aclrtExceptionInfo) -> u32;
                    aclrtGetErrorCodeFromExceptionInfo(info: *const aclrtExceptionInfo) -> u32;
                    aclrtStreamGetId(stream: aclrtStream, streamId: *mut i32) -> aclError;
                    aclrtGetThreadLastTaskId(taskId: *mut u32) -> aclError;
                }
                "users' kernels" needs all {
                    aclrtBinaryLoadFromFile(
                        binPath: *const c_char, options: *mut aclrtBinaryLoadOptions,
                        binHandle: *mut aclrtBinHandle
                    ) -> aclError;
                    aclrtBinaryUnLoad(binHandle: aclrtBinHandle) -> aclError;
                    aclrtBinaryGetFunction(
                        binHandle: aclrtBinHandle, kernelName: *const c_char,
                        funcHandle: *mut aclrtFuncHandle
                    ) -> aclError;
                    aclrtBinaryGetFunctionByEntry(
                        binHandle: aclrtBinHandle, funcEntry: u64, funcHandle: *mut aclrtFuncHandle
                    ) -> aclError;
                    aclrtKernelArgsInit(funcHandle: aclrtFuncHandle, argsHandle: *mut aclrtArgsHandle) -> aclError;
                    aclrtKernelArgsAppend(
                        argsHandle: aclrtArgsHandle, param: *mut c_void, paramSize: usize,
                        paramHandle: *mut aclrtParamHandle
                    ) -> aclError;
                    aclrtKernelArgsFinalize(argsHandle: aclrtArgsHandle) -> aclError;
                    aclrtLaunchKernelWithConfig(
                        funcHandle: aclrtFuncHandle, numBlocks: u32, stream: aclrtStream,
                        cfg: *mut aclrtLaunchKernelCfg, argsHandle: aclrtArgsHandle, reserve: *mut c_void
                    ) -> aclError;
                    aclrtMemsetAsync(
                        devPtr: *mut c_void, maxCount: usize, value: i32, count: usize,
                        stream: aclrtStream
                    ) -> aclError;
                }
                "users' AI CPU kernels" needs all {
                    aclrtBinaryLoadFromData(
                        data: *const c_void, length: usize, options: *const aclrtBinaryLoadOptions,
                        binHandle: *mut aclrtBinHandle
                    ) -> aclError;
                    aclrtRegisterCpuFunc(
                        handle: aclrtBinHandle, funcName: *const c_char, kernelName: *const c_char,
                        funcHandle: *mut aclrtFuncHandle
                    ) -> aclError;
                }
                "profiling" needs all {
                    aclrtEventElapsedTime(ms: *mut f32, startEvent: aclrtEvent, endEvent: aclrtEvent) -> aclError;
                }
                "the runtime's version in reports" needs all {
                    aclsysGetVersionNum(pkgName: *mut c_char, versionNum: *mut i32) -> aclError;
                }
            }
        }
    };
}

macro_rules! declare {
    (
        required { $($name:ident($($param:ident: $type:ty),*) -> $returns:ty;)+ }
        optional { $($feature:literal needs $enough:ident {
            $($maybe:ident($($maybe_param:ident: $maybe_type:ty),*) -> $maybe_returns:ty;)+
        })+ }
    ) => {
        /// If a feature is lost, all of its optional functions are absent.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($type),*) -> $returns,)+
            $($(pub $maybe: Option<unsafe extern "C" fn($($maybe_type),*) -> $maybe_returns>,)+)+
        }

        pub const SIGNATURES: &[Signature] = &[
            $(Signature {
                name: stringify!($name),
                params: &[$((stringify!($param), stringify!($type))),*],
                returns: stringify!($returns),
            },)+
            $($(Signature {
                name: stringify!($maybe),
                params: &[$((stringify!($maybe_param), stringify!($maybe_type))),*],
                returns: stringify!($maybe_returns),
            },)+)+
        ];

        impl Functions {
            /// Fails with the first required symbol that is absent. Otherwise also returns each
            /// feature that is lost, with a symbol that it lacks.
            ///
            /// # Safety
            ///
            /// `find` gives the address of AscendCL's function of that name, which stays loaded.
            pub(crate) unsafe fn resolve(
                find: impl Fn(&str) -> Option<*mut c_void>,
            ) -> Result<(Self, Vec<(&'static str, &'static str)>), &'static str> {
                let mut lost = Vec::new();
                $(
                    let names = [$(stringify!($maybe)),+];
                    if !names.iter().$enough(|name| find(name).is_some()) {
                        let absent = names.into_iter().find(|name| find(name).is_none());
                        lost.extend(absent.map(|name| ($feature, name)));
                    }
                )+
                let find_for = |feature, name| find(name).filter(|_| lost.iter().all(|l| l.0 != feature));
                // SAFETY: each address is that of the function declared, by the caller's promise.
                let functions = unsafe {
                    Self {
                        $($name: function_at(find(stringify!($name)).ok_or(stringify!($name))?),)+
                        $($($maybe: find_for($feature, stringify!($maybe)).map(|at| function_at(at)),)+)+
                    }
                };
                Ok((functions, lost))
            }
        }
    };
}

with_functions!(declare);

/// # Safety
///
/// `F` is a function pointer, and `address` is that of such a function.
pub(crate) unsafe fn function_at<F>(address: *mut c_void) -> F {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&address) }
}
