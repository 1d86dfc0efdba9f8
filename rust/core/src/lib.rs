//! The vocabulary that every other crate shares: tensors, operators, graphs and devices.

pub mod device;
mod dim;
mod dtype;
mod error;
mod fork_safe;
mod format;
pub mod graph;
pub mod layout;
mod memory;
pub mod op;
mod process;
pub mod program;
mod shape;
pub mod sync;
pub mod task;

pub use dim::{Dim, Expr};
pub use dtype::DType;
pub use error::{Cause, Error, ErrorKind, Result};
pub use fork_safe::{ForkSafe, ForkSafeGuard};
pub use format::Format;
pub use graph::Graph;
pub use memory::{DeviceMemory, HostBuffer, Memory};
pub use op::Op;
pub use process::{PerProcess, ProcessId};
pub use shape::{Dims, MAX_RANK, Shape, Signature, TensorDesc, shape_from};
