//! An operator that the host computes, such as one in Python.

use std::sync::Arc;

use ar_core::task::{Body, CustomTask, Driven, Driver, Turn};
use ar_core::{HostBuffer, Memory, Result};

/// Takes the inputs, the outputs, then scratch memory if it asked for any, all on the host.
pub type Execute = Box<dyn Fn(&[Arc<Memory>]) -> Result<()> + Send + Sync>;

struct OnHost {
    inputs: usize,
    outputs: usize,
    scratch: usize,
    execute: Execute,
}

pub fn task(
    [inputs, outputs]: [usize; 2],
    scratch: usize,
    tiling: Vec<u8>,
    execute: Execute,
) -> CustomTask {
    let body = Body::Driven(Box::new(OnHost { inputs, outputs, scratch, execute }));
    CustomTask { scratch, tiling, body, ..CustomTask::nothing() }
}

impl Driven for OnHost {
    unsafe fn run(&self, turn: &Turn, _: &mut dyn Driver) -> Result<()> {
        let (device, tensors) = (turn.bound.device(), self.inputs + self.outputs);
        let on_host = |slot: usize| {
            if device.shares_host_memory() {
                return Ok(Arc::new(turn.memory(slot)));
            }
            let mut copy = HostBuffer::zeroed(turn.slots[slot].1)?;
            if slot < self.inputs || turn.bound.is_poisoned() {
                // SAFETY: it is this task's turn, so nothing is writing its slots.
                unsafe { device.download(&turn.memory(slot), &mut copy) }?;
            }
            Ok(Arc::new(copy.into()))
        };
        let views = (0..tensors + usize::from(self.scratch > 0)).map(on_host);
        let views = views.collect::<Result<Vec<_>>>()?;
        ar_core::task::as_operator(|| (self.execute)(&views))?;
        for slot in (self.inputs..tensors).filter(|_| !device.shares_host_memory()) {
            // SAFETY: the view owns that many host bytes, and the slot is this task's to write.
            unsafe {
                let start = views[slot].address() as *const u8;
                device.upload(
                    std::slice::from_raw_parts(start, views[slot].size()),
                    &turn.memory(slot),
                )
            }?;
        }
        Ok(())
    }
}
