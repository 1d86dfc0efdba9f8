//! The files that Ascend's tools read and write.

pub mod binfile;
pub mod files;
pub mod statistics;
pub mod tree;
