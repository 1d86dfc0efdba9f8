//! A node's tensors, copied to where each has guard bytes on both sides.

use std::ops::Range;
use std::sync::Arc;

use ar_core::device::Launch;
use ar_core::{HostBuffer, Result};

use super::node::{CheckedNode, Use, download};

/// The guard before a tensor. That after it is as long as the tensor, within these bounds.
const GUARD_BYTES: usize = 32 << 10;
const MAX_GUARD_BYTES: usize = 4 << 20;
const ALIGNMENT: usize = 512;

#[derive(Clone, Copy)]
pub(super) enum Poison {
    /// NaN in every float type, and -1.
    Nan,
    /// Numbers that are large, yet changed by adding to them. Slots differ, so that copying from
    /// one's guard to another's shows.
    Number,
    /// For what takes a minimum.
    Negative,
    /// For what asks whether a number is zero.
    Zero,
}

/// Where a slot and its guards are.
pub(super) struct Place {
    pub guarded: Range<usize>,
    pub own: Range<usize>,
}

pub(super) struct Arena<'a> {
    pub node: &'a CheckedNode,
    launch: &'a Arc<Launch>,
    /// Empty for a slot that the node does not touch.
    pub places: Vec<Place>,
    /// What each slot that the node reads held before it.
    contents: Vec<Option<HostBuffer>>,
}

impl<'a> Arena<'a> {
    /// # Safety
    ///
    /// As for `CheckedNode::run_in_plan`, for as long as this lives.
    pub unsafe fn new(node: &'a CheckedNode, launch: &'a Arc<Launch>) -> Result<Self> {
        let (mut places, mut contents, mut end) = (Vec::new(), Vec::new(), 0);
        for (slot, address) in node.slots.iter().zip(node.addresses(launch)) {
            let (start, len) = (end, slot.arg.len);
            let mut own = start..start;
            if slot.usage != Use::None {
                own = start + GUARD_BYTES..start + GUARD_BYTES + len;
                end =
                    (own.end + len.clamp(GUARD_BYTES, MAX_GUARD_BYTES)).next_multiple_of(ALIGNMENT);
            }
            places.push(Place { guarded: start..end, own });
            // SAFETY: the caller's promise.
            let read = || unsafe { download(launch.bound.device(), address, len, false) };
            contents.push(matches!(slot.usage, Use::Read | Use::Updated).then(read).transpose()?);
        }
        Ok(Self { node, launch, places, contents })
    }

    /// The bytes that a trial starts from.
    pub fn image(&self, poison: Poison) -> Result<HostBuffer> {
        let mut image = HostBuffer::zeroed(self.places.last().map_or(0, |last| last.guarded.end))?;
        for (index, (place, contents)) in self.places.iter().zip(&self.contents).enumerate() {
            image[place.guarded.clone()].fill(match (poison, self.node.slots[index].usage) {
                (Poison::Nan, _) => 0xff,
                (Poison::Negative, _) => 0xc7,
                (Poison::Zero, _) => 0,
                (Poison::Number, Use::Read) => 0x47,
                (Poison::Number, _) => 0x48 + (index % 3) as u8,
            });
            contents.iter().for_each(|contents| image[place.own.clone()].copy_from_slice(contents));
        }
        Ok(image)
    }

    /// Runs the node on `image`, and returns what it has made of it.
    pub fn try_on(&self, image: &[u8]) -> Result<HostBuffer> {
        let device = self.launch.bound.device();
        let memory = Arc::new(device.allocate(image.len())?);
        let bases = self.places.iter().map(|place| memory.address() + place.own.start).collect();
        // SAFETY: the memory is new, holds every place, and is idle again once the node has run.
        unsafe {
            device.upload(image, &memory)?;
            self.node.run(self.launch, bases, Some(memory.clone()))?;
            download(device, memory.address(), image.len(), false)
        }
    }
}
