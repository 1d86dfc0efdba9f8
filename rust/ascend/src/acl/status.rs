//! From a status code to an error that has its meaning and the vendor's message.

use std::ffi::CStr;
use std::fmt;

use ar_acl_sys::{ACL_SUCCESS, Functions};
use ar_core::Error;

/// A call that failed.
#[derive(Clone, Debug)]
pub(crate) struct Status {
    pub call: &'static str,
    /// `None` for a call that can only return null, or that we refused to make.
    pub code: Option<i32>,
    pub message: String,
}

pub(crate) type AclResult<T = ()> = Result<T, Status>;

/// Calls one of `functions` and checks its status. Like the call, this is unsafe.
macro_rules! acl {
    ($functions:expr, $name:ident($($argument:expr),*)) => {
        $crate::acl::status::check($functions, stringify!($name), ($functions.$name)($($argument),*))
    };
    ($functions:expr, optional $name:ident($($argument:expr),*)) => {{
        let function = $functions.$name.expect("the caller has checked that the feature is there");
        $crate::acl::status::check($functions, stringify!($name), function($($argument),*))
    }};
}
pub(crate) use acl;

pub(crate) fn check(functions: &Functions, call: &'static str, code: i32) -> AclResult {
    if code == ACL_SUCCESS { Ok(()) } else { Err(Status::new(functions, call, Some(code))) }
}

impl Status {
    /// The vendor's message is per thread and is cleared by reading, so this must follow the call.
    ///
    /// Reading it queries the driver, and on some chips runs a task on a new stream. So a caller
    /// that expects a refusal looks at the code first.
    #[cold]
    pub fn new(functions: &Functions, call: &'static str, code: Option<i32>) -> Self {
        // SAFETY: the result is null, or a string that lasts until the next call.
        let message =
            unsafe { (functions.aclGetRecentErrMsg)().as_ref().map(|text| CStr::from_ptr(text)) };
        let message =
            message.map(|text| text.to_string_lossy().trim().to_owned()).unwrap_or_default();
        Self { call, code, message }
    }

    pub fn is_one_of(&self, codes: &[i32]) -> bool {
        self.code.is_some_and(|code| codes.contains(&code))
    }
}

pub(crate) fn meaning(code: i32) -> &'static str {
    match code {
        100000 | 107000 => "bad argument",
        100001 => "AscendCL is not initialised",
        107001 => "bad device id",
        107002 => "no current context",
        107003 => "the stream belongs to another context",
        107008 => "unaligned address",
        107017 => "bad handle",
        107024..=107038 | 107041 | 507903 => "not allowed in a capture",
        161001 => "null argument",
        161002 => "bad dtype, shape or value",
        207000 => "not supported",
        207001 | 207018 => "out of memory",
        207004 => "no device",
        207005 | 207009 | 207010 => "out of device resources",
        207007 => "out of events",
        207008 => "out of streams",
        361001 => "a runtime call failed",
        507011 => "a replayed capture failed",
        507014 => "AI Core timeout",
        507015 => "AI Core fault",
        507017 => "AI CPU timeout",
        507018 => "AI CPU fault",
        507033 => "device setup failed",
        507034 => "vector core timeout",
        507035 => "vector core fault",
        507046 | 507047 => "synchronisation timed out",
        507053 => "device memory fault",
        507054 => "uncorrectable memory error",
        507899 => "driver error",
        561001 => "shape inference failed",
        561002 => "tiling failed",
        561003 => "kernel not found",
        561103 | 561108 => "a kernel's configuration could not be read",
        561107 => "the operator path is missing",
        561112 => "the kernel package is missing",
        100000..200000 => "a mistake of the caller's",
        200000..300000 => "a missing resource or feature",
        _ => "an internal or device error",
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed", self.call)?;
        if let Some(code) = self.code {
            write!(f, " with {code} ({})", meaning(code))?;
        }
        if !self.message.is_empty() {
            write!(f, ": {}", self.message)?;
        }
        Ok(())
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::new(status)
    }
}
