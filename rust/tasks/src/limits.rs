//! What one launch may ask for. Every device enforces these, so a laptop finds what an NPU would.

use ar_core::task::ADDRESS_BYTES;
use ar_core::{Result, ensure};

/// The count has 16 bits in the hardware's task, and a larger one fails only when it runs.
pub const MAX_BLOCK_DIM: u64 = 65_535;
/// AscendCL's most parameters for one kernel.
pub const MAX_SLOTS: usize = 128;
/// AscendCL's argument buffer, less the eight slots that it may add.
pub const MAX_ARGS_BYTES: usize = (64 << 10) - 8 * ADDRESS_BYTES;
/// One block of ATB's tiling pool.
pub const MAX_TILING_BYTES: usize = 3 << 20;

pub(crate) fn check_slots(count: usize) -> Result<()> {
    ensure!(count <= MAX_SLOTS, "its table has {count} slots, but the limit is {MAX_SLOTS}");
    Ok(())
}

pub(crate) fn check_args(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_ARGS_BYTES,
        "its arguments have {bytes} bytes, but the limit is {MAX_ARGS_BYTES}"
    );
    Ok(())
}

/// `declared` is the operator's own maximum.
pub fn check_tiling(bytes: usize, declared: Option<usize>) -> Result<()> {
    if let Some(declared) = declared {
        ensure!(
            bytes <= declared,
            "its tiling has {bytes} bytes, but its declared maximum is {declared}"
        );
    }
    ensure!(
        bytes <= MAX_TILING_BYTES,
        "its tiling has {bytes} bytes, but the limit is {MAX_TILING_BYTES}"
    );
    Ok(())
}
