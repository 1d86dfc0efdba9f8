//! What an AI CPU kernel is given, and what it promises of its outputs.

use std::fmt;

use ar_core::DType;
use ar_core::task::*;

pub const HEAD_BYTES: usize = 20;

/// What is known of an output's axis before the kernel has run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Length {
    Exactly(usize),
    AtMost(usize),
    Any,
}

impl fmt::Debug for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(length) => write!(f, "{length}"),
            Self::AtMost(bound) => write!(f, "at most {bound}"),
            Self::Any => f.write_str("any"),
        }
    }
}

/// An output of a kernel that decides its outputs' shapes.
pub struct Promise {
    pub dtype: DType,
    pub lengths: Vec<Length>,
}

/// GE's numbers for when a node's output shapes are known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ShapeKind {
    FromInputShapes = 1,
    Bounded = 3,
    Unbounded = 4,
}

/// A launch's arguments, and the bytes in device memory that they point to.
pub(crate) struct Prepared {
    /// Its slots are the inputs, the outputs, then `side_data`.
    pub args: ArgBlock,
    /// The ext-info, then for the descriptor form the private data.
    pub side_data: Vec<u8>,
    pub ext_info_len: usize,
}

/// `[length][address count][ext-info length][ext-info address][addresses][private data]`
pub(crate) fn with_head(sizes: &[usize], ext_info_len: usize, private_data: &[u8]) -> ArgBlock {
    let mut args = ArgBlock::default();
    let total = HEAD_BYTES + ADDRESS_BYTES * sizes.len() + private_data.len();
    for number in [total, sizes.len(), ext_info_len] {
        args.push_bytes(&(number as u32).to_le_bytes());
    }
    args.push_tensor(sizes.len(), ext_info_len);
    sizes.iter().enumerate().for_each(|(slot, &bytes)| args.push_tensor(slot, bytes));
    args.push_bytes(private_data);
    args
}
