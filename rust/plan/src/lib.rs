//! Turns tasks and the buffers they touch into a program: the waits between streams, and a place in
//! the workspace for every intermediate. Nothing here knows about devices or operators.

mod address;
mod align;
mod memo;
mod order;
mod pack;
mod planner;
mod verify;
mod workload;

pub use address::AddressSpace;
pub use align::{ALIGNMENT, align, slot_size, stream_offsets};
pub use memo::Planner;
pub use pack::{Lifetimes, Packing};
pub use planner::{Layout, Reuse, plan};
pub use verify::{Fault, Violation, verify};
pub use workload::Workload;
