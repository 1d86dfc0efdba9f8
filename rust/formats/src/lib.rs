//! The files that Ascend's tools read and write.

pub mod binfile;
pub mod dump;
pub mod files;
pub mod ge;
pub mod mark;
pub mod notes;
pub mod statistics;
pub mod stored;
pub mod tree;
