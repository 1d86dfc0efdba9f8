//! Runs graphs on a device: `Runner` --setup--> `Plan` --bind--> `Binding` --launch--> `Execution`.

mod binding;
mod check;
mod direct;
pub mod dump;
mod execution;
mod explain;
mod lowering;
mod observe;
mod plan;
pub mod profile;
mod runner;
mod shapes;
mod stats;
mod tables;
mod tensor;
mod timeline;
pub mod watch;

pub use binding::Binding;
pub use execution::{Execution, Host};
pub use plan::Plan;
pub use runner::{Options, Runner};
pub use shapes::Evaluate;
pub use stats::{Counter, Stats};
pub use tensor::Tensor;
pub use timeline::{await_writes, drain};
