//! Logical addresses: a plan's regions laid end to end, so that its tables need no real memory.

use std::ops::Range;

use ar_core::{Result, bail, ensure};

use crate::align::{ALIGNMENT, align, overflow};

/// Each region's logical addresses. They ascend, are apart, and leave 0 free to mean null.
#[derive(Clone, Debug)]
pub struct AddressSpace(Vec<Range<usize>>);

impl AddressSpace {
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut end = 0usize;
        let place = |size: usize| {
            // The gap makes an address just past one region an error, not the next one's start.
            let start = align(end)?.checked_add(ALIGNMENT).ok_or_else(overflow)?;
            end = start.checked_add(size).ok_or_else(overflow)?;
            Ok(start..end)
        };
        sizes.into_iter().map(place).collect::<Result<_>>().map(Self)
    }

    pub fn regions(&self) -> &[Range<usize>] {
        &self.0
    }

    /// The region that holds all `len` bytes at `address`, and their offset in it. Null has none.
    pub fn locate(&self, address: usize, len: usize) -> Result<Option<(usize, usize)>> {
        if address == 0 {
            ensure!(len == 0, "given a null address for {len} bytes");
            return Ok(None);
        }
        let index = self.0.partition_point(|region| region.start <= address).checked_sub(1);
        let Some(index) = index.filter(|&index| address <= self.0[index].end) else {
            bail!("the logical address {address:#x} is in no region");
        };
        let Range { start, end } = self.0[index];
        ensure!(
            len <= end - address,
            "{len} bytes at the logical address {address:#x} overrun their region, which ends at {end:#x}"
        );
        Ok(Some((index, address - start)))
    }
}
