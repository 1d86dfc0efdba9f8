use ar_core::{Error, Result};

/// Every part of the workspace starts at, and spans, a multiple of this.
pub const ALIGNMENT: usize = 512;

/// AscendCL's kernels may touch a tensor's size rounded up to this, plus this much again.
const DEVICE_PADDING: usize = 32;

pub(crate) fn overflow() -> Error {
    Error::new("the workspace size overflows 64 bits")
}

/// `size` rounded up to a multiple of 512.
pub fn align(size: usize) -> Result<usize> {
    size.checked_next_multiple_of(ALIGNMENT).ok_or_else(overflow)
}

/// The workspace that `size` bytes take up, with the padding that AscendCL requires.
///
/// Every device pads alike, so that a CPU run exercises the same layout rules.
pub fn slot_size(size: usize) -> Result<usize> {
    match size {
        0 => Ok(0),
        // Rounding to 32 first would change nothing: 512 is a multiple of 32.
        _ => align(size.checked_add(DEVICE_PADDING).ok_or_else(overflow)?),
    }
}

/// The largest size that takes up as much as `size` does.
pub(crate) fn largest_in_slot(size: usize) -> usize {
    let padded = size.saturating_add(DEVICE_PADDING - 1) | (ALIGNMENT - 1);
    if size == 0 { 0 } else { size.max(padded - (DEVICE_PADDING - 1)) }
}

/// Where each stream's scratch starts, and where the last one ends.
pub fn stream_offsets(sizes: &[usize]) -> Result<(Vec<usize>, usize)> {
    let mut offsets = Vec::with_capacity(sizes.len());
    let mut end = 0usize;
    for &size in sizes {
        offsets.push(end);
        end = end.checked_add(align(size)?).ok_or_else(overflow)?;
    }
    Ok((offsets, end))
}
