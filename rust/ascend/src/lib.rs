//! The `npu` device, through AscendCL. It has run on a simulator only, not on hardware.
//!
//! The raw declarations are in `ar-acl-sys`. Each layer here uses only those before it: `acl`,
//! `lower`, `runs` and `inspect`, and `device`.

mod acl;
mod device;
mod inspect;
mod lower;
mod runs;

pub use ar_acl_sys::{Missing, Problem};
pub use device::Npu;
pub use inspect::{Installation, advice, inspect};
