use std::ffi::c_void;

pub type aclError = i32;
pub type aclnnStatus = i32;

pub type aclrtContext = *mut c_void;
pub type aclrtStream = *mut c_void;
pub type aclrtEvent = *mut c_void;
pub type aclmdlRI = *mut c_void;
pub type aclrtBinHandle = *mut c_void;
pub type aclrtFuncHandle = *mut c_void;
pub type aclrtArgsHandle = *mut c_void;
pub type aclrtParamHandle = *mut c_void;

// C enums, each of four bytes.
pub type aclDataType = i32;
pub type aclFormat = i32;
pub type aclrtMemMallocPolicy = i32;
pub type aclrtMemcpyKind = i32;
pub type aclmdlRICaptureMode = i32;
pub type aclrtBinaryLoadOptionType = i32;

macro_rules! opaque {
    ($($name:ident)+) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )+};
}

opaque!(aclTensor aclTensorList aclScalar aclIntArray aclOpExecutor aclrtExceptionInfo aclrtLaunchKernelCfg);

#[repr(C)]
pub struct aclrtBinaryLoadOption {
    pub kind: aclrtBinaryLoadOptionType,
    /// A union, of which every member that we use is the first word.
    pub value: [u32; 4],
}

#[repr(C)]
pub struct aclrtBinaryLoadOptions {
    pub options: *mut aclrtBinaryLoadOption,
    pub numOpt: usize,
}

pub type aclrtExceptionInfoCallback = unsafe extern "C" fn(*mut aclrtExceptionInfo);

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal;)+) => {
        $(pub const $name: $type = $value;)+

        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $value)),+];
    };
}

constants! {
    ACL_SUCCESS: aclError = 0;
    ACL_ERROR_INVALID_PARAM: aclError = 100000;
    ACL_ERROR_UNINITIALIZE: aclError = 100001;
    ACL_ERROR_REPEAT_INITIALIZE: aclError = 100002;
    ACL_ERROR_REPEAT_FINALIZE: aclError = 100037;
    ACL_ERROR_RT_PARAM_INVALID: aclError = 107000;
    ACL_ERROR_RT_INVALID_DEVICEID: aclError = 107001;
    ACL_ERROR_RT_CONTEXT_NULL: aclError = 107002;
    ACL_ERROR_RT_STREAM_CONTEXT: aclError = 107003;
    ACL_ERROR_RT_ADDR_UNALIGNED: aclError = 107008;
    ACL_ERROR_RT_INVALID_HANDLE: aclError = 107017;
    ACL_ERROR_RT_CAPTURE_DEPENDENCY: aclError = 107024;
    ACL_ERROR_RT_STREAM_UNJOINED: aclError = 107025;
    ACL_ERROR_RT_STREAM_CAPTURED: aclError = 107027;
    ACL_ERROR_RT_EVENT_CAPTURED: aclError = 107028;
    ACL_ERROR_RT_STREAM_NOT_CAPTURED: aclError = 107029;
    ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT: aclError = 107030;
    ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD: aclError = 107038;
    ACL_ERROR_RT_CAPTURE_MODE_BLOCK_ASYNC: aclError = 107041;
    ACL_ERROR_RT_FEATURE_NOT_SUPPORT: aclError = 207000;
    ACL_ERROR_RT_MEMORY_ALLOCATION: aclError = 207001;
    ACL_ERROR_RT_NO_DEVICE: aclError = 207004;
    ACL_ERROR_RT_RESOURCE_ALLOC_FAIL: aclError = 207005;
    ACL_ERROR_RT_NO_EVENT_RESOURCE: aclError = 207007;
    ACL_ERROR_RT_NO_STREAM_RESOURCE: aclError = 207008;
    ACL_ERROR_RT_NO_NOTIFY_RESOURCE: aclError = 207009;
    ACL_ERROR_RT_NO_MODEL_RESOURCE: aclError = 207010;
    ACL_ERROR_RT_DEVICE_OOM: aclError = 207018;
    ACL_ERROR_RT_MODEL_EXECUTE: aclError = 507011;
    ACL_ERROR_RT_AICORE_EXCEPTION: aclError = 507015;
    ACL_ERROR_RT_AICPU_EXCEPTION: aclError = 507018;
    ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED: aclError = 507903;
    ACLNN_ERR_PARAM_NULLPTR: aclnnStatus = 161001;
    ACLNN_ERR_PARAM_INVALID: aclnnStatus = 161002;
    ACLNN_ERR_RUNTIME_ERROR: aclnnStatus = 361001;
    ACLNN_ERR_INNER: aclnnStatus = 561000;
    ACLNN_ERR_INNER_TILING_ERROR: aclnnStatus = 561002;

    ACL_FORMAT_ND: aclFormat = 2;
    ACL_MEM_MALLOC_HUGE_FIRST: aclrtMemMallocPolicy = 0;
    ACL_MEMCPY_HOST_TO_HOST: aclrtMemcpyKind = 0;
    ACL_MEMCPY_HOST_TO_DEVICE: aclrtMemcpyKind = 1;
    ACL_MEMCPY_DEVICE_TO_HOST: aclrtMemcpyKind = 2;
    ACL_MEMCPY_DEVICE_TO_DEVICE: aclrtMemcpyKind = 3;
    ACL_RT_BINARY_LOAD_OPT_CPU_KERNEL_MODE: aclrtBinaryLoadOptionType = 3;
    ACL_EVENT_SYNC: u32 = 1;
    ACL_EVENT_TIME_LINE: u32 = 8;
    ACL_MODEL_RI_CAPTURE_MODE_GLOBAL: aclmdlRICaptureMode = 0;
    ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL: aclmdlRICaptureMode = 1;
    ACL_MODEL_RI_CAPTURE_MODE_RELAXED: aclmdlRICaptureMode = 2;
}
