//! GE's TBE task: a kernel that runs once per block, over `[inputs][outputs][workspaces][tiling]`.

use std::sync::Arc;

use ar_core::task::*;
use ar_core::{Error, Result, TensorDesc, ensure};

use crate::limits::{MAX_BLOCK_DIM, check_slots, check_tiling};

/// What a tiling function decides for one set of shapes.
#[derive(Default)]
pub struct Tiling {
    pub block_dim: u64,
    pub data: Vec<u8>,
    pub key: Option<u64>,
    pub workspaces: Vec<usize>,
    /// The outputs that the kernel accumulates into.
    pub cleared_outputs: Vec<usize>,
}

/// Where the next workspace may start: a kernel may touch 32 bytes past a multiple of 32.
fn after_padding(end: usize) -> Option<usize> {
    end.checked_add(32)?.checked_next_multiple_of(64)
}

pub fn task(
    binary: Arc<Binary>,
    entry: String,
    tiling: Tiling,
    inputs: &[TensorDesc],
    outputs: &[TensorDesc],
) -> Result<CustomTask> {
    let Tiling { block_dim, data, key, workspaces, cleared_outputs } = tiling;
    let function = Function { binary, entry, tiling_key: key, convention: Convention::AiCore };
    ensure!(
        (1..=MAX_BLOCK_DIM).contains(&block_dim),
        "kernel {} has a block dim of {block_dim}, but the limit is 1 to {MAX_BLOCK_DIM}",
        function.symbol()
    );
    let tensors = inputs.len() + outputs.len();
    check_slots(tensors + workspaces.len() + usize::from(!data.is_empty()))?;
    check_tiling(data.len(), None)?;
    if let Some(output) = cleared_outputs.iter().find(|&&output| output >= outputs.len()) {
        ar_core::bail!("it clears output {output}, but has only {}", outputs.len());
    }

    let mut args = ArgBlock::default();
    for (slot, desc) in inputs.iter().chain(outputs).enumerate() {
        args.push_tensor(slot, desc.bytes());
    }
    let (mut scratch, mut scratch_gaps) = (0, Vec::new());
    for size in workspaces {
        if size == 0 {
            args.push_null();
            continue;
        }
        let start = if scratch == 0 { Some(0) } else { after_padding(scratch) };
        let span = start.and_then(|start| Some((start, start.checked_add(size)?)));
        let (start, end) = span.ok_or_else(|| Error::new("its workspaces overflow 64 bits"))?;
        args.push_address(Target::Slot(tensors), start);
        scratch_gaps.extend((scratch > 0).then_some(scratch..start));
        scratch = end;
    }
    if !data.is_empty() {
        args.push_address(Target::Slot(tensors + usize::from(scratch > 0)), 0);
    }
    let cleared = cleared_outputs.iter().map(|output| inputs.len() + output).collect();
    let launch = KernelLaunch { block_dim: block_dim as u32, args, cleared };
    Ok(CustomTask {
        scratch,
        scratch_gaps,
        tiling: data,
        functions: vec![function],
        body: Body::Launch(launch),
    })
}
