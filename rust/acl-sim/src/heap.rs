//! The blocks of device and pinned memory.

use std::collections::BTreeMap;

use ar_acl_sys::*;

use crate::refusal::*;

/// NaN in every float type, and -1 as an index.
pub const POISON: u8 = 0xFF;

/// Set in device addresses, so that the host crashes if it reads one.
pub const DEVICE_BIT: usize = 1 << 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Device(u32),
    Pinned,
}

pub struct Block {
    pub bytes: Vec<u8>,
    pub size: usize,
    pub place: Place,
    pub serial: Handle,
}

/// Bytes that were inside a live block when a task was queued.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub len: usize,
    /// The block's start and serial number, since a later block may get the same address.
    pub block: (usize, Handle),
}

impl Span {
    pub fn on_host(self) -> *mut u8 {
        (self.address & !DEVICE_BIT) as _
    }
}

#[derive(Default)]
pub struct Memory(pub BTreeMap<usize, Block>);

/// What kernels may touch of a piece of `len` bytes.
pub fn padded(len: usize) -> usize {
    len.next_multiple_of(32) + 32
}

impl Memory {
    pub fn blocks(&self) -> usize {
        self.0.len()
    }

    pub fn bytes(&self) -> usize {
        self.0.values().map(|block| block.size).sum()
    }

    pub fn span(&self, address: usize, len: usize, place: Place) -> Outcome<Span> {
        let found = self
            .0
            .range(..=address)
            .next_back()
            .filter(|(start, block)| address - *start < block.size);
        match found {
            Some((&start, block))
                if block.place == place && len <= block.size - (address - start) =>
            {
                Ok(Span { address, len, block: (start, block.serial) })
            }
            Some((_, block)) if block.place == place => Err(violation(
                ACL_ERROR_RT_PARAM_INVALID,
                format!("{len} bytes, padding included, overrun their block"),
            )),
            _ => Err(violation(
                ACL_ERROR_RT_PARAM_INVALID,
                format!("{address:#x} is not {place:?} memory"),
            )),
        }
    }

    /// From `address` to the end of its block, if it is in the memory of a device.
    pub fn rest_of_block(&self, address: usize) -> Option<Span> {
        let (&start, block) = self.0.range(..=address).next_back()?;
        let len = block.size.checked_sub(address - start).filter(|&len| len > 0)?;
        (block.place != Place::Pinned).then_some(Span {
            address,
            len,
            block: (start, block.serial),
        })
    }

    /// As `span`, for what a stream will use.
    pub fn aligned_span(&self, address: usize, len: usize, place: Place) -> Outcome<Span> {
        if !address.is_multiple_of(64) {
            return Err(violation(
                ACL_ERROR_RT_ADDR_UNALIGNED,
                format!("{address:#x} is not a multiple of 64"),
            ));
        }
        self.span(address, len, place)
    }

    pub fn check_live(&self, span: &Span) -> Outcome {
        let (start, serial) = span.block;
        let live = self.0.get(&start).filter(|block| block.serial == serial);
        live.map(drop).ok_or_else(|| {
            violation(ACL_ERROR_RT_AICORE_EXCEPTION, "a task uses memory that was freed")
        })
    }
}
