//! `ascend_runner._native`. The GIL is released for all work and waiting, and no other crate, and
//! so no stream thread, ever needs it.

mod arguments;
mod array;
mod device;
mod dlpack;
mod error;
mod execution;
mod files;
mod graph;
mod log;
mod memory;
mod plan;
mod profile;
mod runner;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        device::{drain, inspect_npu},
        error::{Error, UnsupportedError},
        execution::{Binding, Run},
        files::{Dump, load, save, to_logical},
        graph::Graph,
        memory::{align, pack, stream_offsets},
        plan::{Plan, Task},
        profile::Profile,
        runner::Runner,
        tensor::{Tensor, empty, from_dlpack, tensor},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Timings of a debug build mean nothing.
    #[pymodule_export]
    const IS_DEBUG_BUILD: bool = cfg!(debug_assertions);

    #[pymodule_export]
    const MAX_STREAMS: usize = ar_core::graph::MAX_STREAMS;
}
