//! Runs graphs on a device: `Runner` --setup--> `Plan` --bind--> `Binding` --launch--> `Execution`.

mod binding;
pub mod dump;
mod explain;
mod plan;
mod runner;
mod stats;
mod tensor;
mod timeline;

pub use binding::{Binding, Execution};
pub use plan::Plan;
pub use runner::{Options, Runner};
pub use stats::{Counter, Stats};
pub use tensor::Tensor;
pub use timeline::{await_writes, drain};
