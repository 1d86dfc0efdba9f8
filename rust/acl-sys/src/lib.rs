//! AscendCL's raw declarations, looked up at run time by file and symbol.
//!
//! The names are the vendor's, so that its pages can be read beside this code.
#![allow(non_camel_case_types, non_snake_case)]

mod functions;
mod loader;
mod operators;
mod types;

pub use functions::{Functions, SIGNATURES};
pub use loader::{Library, Missing, Problem};
pub use operators::{Argument, Operator, ParamKind, Phases, SecondPhase, c_types, dtypes};
pub use types::*;

/// A declaration as text, for checking against the vendor's.
pub struct Signature {
    pub name: &'static str,
    pub params: &'static [(&'static str, &'static str)],
    pub returns: &'static str,
}
