//! What lowering gives a run for each task.

use std::sync::Arc;

use ar_acl_sys::aclrtMemcpyKind;
use ar_core::task::{Body, Convention, CustomTask};
use ar_core::{Op, TensorDesc};

use crate::acl::binary::DeviceFunction;
use crate::acl::call::Call;

pub(crate) enum NpuKernel {
    /// Every output is empty.
    Nothing,
    Call(Call),
    Check(Check),
    /// All of the first slot, to the front of the second.
    Memcpy(aclrtMemcpyKind),
    Custom {
        task: Arc<CustomTask>,
        functions: Vec<DeviceFunction>,
    },
}

impl NpuKernel {
    /// What runs it, for profiles.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Nothing => "NONE",
            Self::Call(_) => "ACLNN",
            Self::Check(_) | Self::Memcpy(_) => "MEMCPY",
            Self::Custom { task, functions } => match (&task.body, functions.first()) {
                (_, Some(function)) if function.convention == Convention::AiCore => "AI_CORE",
                (_, Some(_)) => "AI_CPU",
                (Body::Nothing, None) => "NONE",
                (_, None) if task.stops_the_host() => "HOST",
                (_, None) => "MEMCPY",
            },
        }
    }

    pub fn is_driven(&self) -> bool {
        matches!(self, Self::Custom { task, .. } if matches!(task.body, Body::Driven(_)))
    }
}

/// Copies the values that an operator has to check to the host, which judges them when the run
/// ends. The kernels meanwhile work with values that have been forced into range.
pub(crate) struct Check {
    pub op: Op,
    pub inputs: Vec<TensorDesc>,
}
