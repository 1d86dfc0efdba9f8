//! Checked calls, and types that own what the calls return. Nothing here knows about plans.

pub(crate) mod allocator;
pub(crate) mod binary;
pub(crate) mod call;
pub(crate) mod chip;
pub(crate) mod context;
pub(crate) mod faults;
pub(crate) mod handles;
pub(crate) mod library;
pub(crate) mod status;
