use ar_core::Result;
use ar_core::program::{Arg, Program, Role, Task};

use crate::align::{overflow, slot_size, stream_offsets};
use crate::order::Order;
use crate::{Lifetimes, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    /// Intermediates share bytes wherever stream order or a wait keeps their lives apart.
    On,
    /// Every intermediate has bytes of its own.
    Off,
}

/// The workspace: `[stream 0 scratch][stream 1 scratch]...[intermediates]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub stream_sizes: Vec<usize>,
    pub stream_offsets: Vec<usize>,
    pub intermediate_size: usize,
    /// The most intermediate bytes alive at once in program order. No packing can use fewer.
    pub lower_bound: usize,
    pub workspace_size: usize,
}

pub fn plan(workload: &Workload, reuse: Reuse) -> Result<(Program, Layout)> {
    let order = Order::of(workload);

    let mut stream_sizes = vec![0; workload.stream_count];
    let mut lifetimes = Lifetimes::new(workload.stream_count);
    let mut packed_as = vec![None; workload.buffers.len()];
    for (task, step) in workload.steps.iter().enumerate() {
        stream_sizes[step.stream] = slot_size(step.scratch)?.max(stream_sizes[step.stream]);
        for &(_, index) in workload.uses_of(step) {
            let buffer = &workload.buffers[index];
            if buffer.region.is_none() && buffer.size > 0 && packed_as[index].is_none() {
                let size = slot_size(buffer.size)?;
                packed_as[index] =
                    Some(lifetimes.add(size, step.stream, task, order.free_from(index))?);
            }
        }
    }
    let packing = match reuse {
        Reuse::On => lifetimes.pack(None),
        Reuse::Off => lifetimes.stack(),
    };
    let (stream_offsets, scratch_size) = stream_offsets(&stream_sizes)?;
    let workspace_size = scratch_size.checked_add(packing.size).ok_or_else(overflow)?;

    let locate = |&(role, index): &(Role, usize)| {
        let buffer = &workload.buffers[index];
        let offset = packed_as[index].map_or(0, |packed| scratch_size + packing.offsets[packed]);
        let region = buffer.region.unwrap_or(0);
        Arg { role, region, offset, len: buffer.size, buffer: Some(index) }
    };
    let mut args = Vec::with_capacity(workload.uses.len());
    let mut tasks = Vec::with_capacity(workload.steps.len());
    for (step, waits) in workload.steps.iter().zip(order.waits) {
        let (uses, start) = (workload.uses_of(step), args.len());
        let is_operand = |&(role, _): &(Role, usize)| matches!(role, Role::Input | Role::Output);
        let (operands, rest) = uses.split_at(uses.partition_point(is_operand));
        args.extend(operands.iter().map(locate));
        if step.scratch > 0 {
            let (offset, len) = (stream_offsets[step.stream], step.scratch);
            args.push(Arg { role: Role::Scratch, region: 0, offset, len, buffer: None });
        }
        args.extend(rest.iter().map(locate));
        tasks.push(Task { node: step.node, stream: step.stream, args: start..args.len(), waits });
    }

    let mut regions = workload.regions.clone();
    regions[0].1 = workspace_size;
    let program = Program { tasks, args, regions, stream_count: workload.stream_count };
    let (intermediate_size, lower_bound) = (packing.size, packing.lower_bound);
    let layout =
        Layout { stream_sizes, stream_offsets, intermediate_size, lower_bound, workspace_size };
    Ok((program, layout))
}
