//! Turns what a user's operator asks for into a task that any device can run.
//!
//! `python/ascend_runner/include/ascend_runner.h` has the same layouts for the kernel's side.

pub mod aicpu;
mod aicpu_args;
pub mod ext_info;
pub mod host;
pub mod limits;
mod results;
pub mod tiled;
