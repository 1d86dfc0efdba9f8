//! GE's two AI CPU tasks: the one with a packed head, and the one with a descriptor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ar_core::task::*;
use ar_core::{Result, TensorDesc};

pub use crate::aicpu_args::{HEAD_BYTES, Length, Promise};
use crate::aicpu_args::{Prepared, ShapeKind, with_head};
use crate::ext_info::{self, Record, TypedShape};
use crate::limits::{check_args, check_slots, check_tiling};
use crate::results::DataDependent;
pub use crate::results::Summary;

pub const DESCRIPTOR_BYTES: usize = 112;
/// The function, from our header, that moves results out of the library's own allocations.
const COPY_ENTRY: &str = "ar_copy_results";
/// A single operator belongs to no session.
const NO_SESSION: u64 = u64::MAX;

pub struct Kernel {
    pub name: String,
    pub binary: Arc<Binary>,
    pub entry: String,
    pub convention: Convention,
    pub private_data: Vec<u8>,
}

/// The descriptor, then the table that it points to. Its workspace holds the private data, where
/// GE has the node's definition.
fn with_descriptor(
    sizes: &[usize],
    kernel_id: u64,
    ext_info_len: usize,
    private: (usize, usize),
) -> ArgBlock {
    const TENSORFLOW: u32 = 0;
    const RUN_KERNEL: u32 = 1;
    let (mut args, side_data) = (ArgBlock::default(), Target::Slot(sizes.len()));
    args.push_bytes(&[TENSORFLOW.to_le_bytes(), RUN_KERNEL.to_le_bytes()].concat());
    // After the step counter and the ids come the length and offset of three messages.
    for number in [NO_SESSION, 0, kernel_id, private.1 as u64, 0, 0, 0, 0, 0] {
        args.push_bytes(&number.to_le_bytes());
    }
    args.push_address(side_data, private.0);
    args.push_address(Target::Args, DESCRIPTOR_BYTES);
    args.push_bytes(&(ext_info_len as u64).to_le_bytes());
    args.push_address(side_data, 0);
    sizes.iter().enumerate().for_each(|(slot, &bytes)| args.push_tensor(slot, bytes));
    args
}

impl Kernel {
    fn function(&self, entry: &str, convention: Convention) -> Function {
        Function {
            binary: self.binary.clone(),
            entry: entry.to_owned(),
            tiling_key: None,
            convention,
        }
    }

    fn prepare(
        &self,
        kind: ShapeKind,
        inputs: &[TensorDesc],
        outputs: &[TensorDesc],
    ) -> Result<Prepared> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let kernel_id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let typed = |desc: &TensorDesc| TypedShape {
            dtype: desc.dtype().code(),
            dims: desc.shape().iter().map(|&length| length as i64).collect(),
        };
        let mut side_data = ext_info::build(&[
            Record::ShapeKind(kind as i32),
            Record::InputShapes(inputs.iter().map(typed).collect()),
            Record::OutputShapes(outputs.iter().map(typed).collect()),
            Record::UpdateAddress(3),
            Record::OpName(self.name.as_bytes().to_vec()),
            Record::Session { session_id: NO_SESSION, kernel_id, flag: 0 },
            Record::Bitmap(u64::from(kind == ShapeKind::FromInputShapes)),
            Record::Topic(0),
        ])?;
        let slot_size = |output: &TensorDesc| match kind {
            ShapeKind::Unbounded => size_of::<Summary>(),
            _ => output.bytes(),
        };
        let sizes = inputs.iter().map(TensorDesc::bytes).chain(outputs.iter().map(slot_size));
        let (sizes, ext_info_len): (Vec<_>, _) = (sizes.collect(), side_data.len());
        check_slots(sizes.len())?;
        let args = if self.convention == Convention::AiCpuDescriptor {
            side_data.resize(ext_info_len.next_multiple_of(32), 0);
            let private = (side_data.len(), self.private_data.len());
            side_data.extend(&self.private_data);
            with_descriptor(&sizes, kernel_id, ext_info_len, private)
        } else {
            with_head(&sizes, ext_info_len, &self.private_data)
        };
        check_args(args.size())?;
        check_tiling(side_data.len(), None)?;
        Ok(Prepared { args, side_data, ext_info_len })
    }

    /// The task of a kernel whose outputs' shapes follow from its inputs'.
    pub fn task(&self, inputs: &[TensorDesc], outputs: &[TensorDesc]) -> Result<CustomTask> {
        let Prepared { args, side_data, .. } =
            self.prepare(ShapeKind::FromInputShapes, inputs, outputs)?;
        Ok(CustomTask {
            scratch: 0,
            scratch_gaps: Vec::new(),
            tiling: side_data,
            functions: vec![self.function(&self.entry, self.convention)],
            body: Body::Launch(KernelLaunch { block_dim: 1, args, cleared: Vec::new() }),
        })
    }

    /// The task of a kernel that decides them. The task's own outputs are the results' shapes.
    pub fn data_dependent_task(
        &self,
        inputs: &[TensorDesc],
        promises: Vec<Promise>,
    ) -> Result<CustomTask> {
        let is_unbounded = promises.iter().any(|output| output.lengths.contains(&Length::Any));
        let kind = if is_unbounded { ShapeKind::Unbounded } else { ShapeKind::Bounded };
        let largest = |output: &Promise| {
            let bound = |length: &Length| match *length {
                Length::Exactly(length) | Length::AtMost(length) => length,
                Length::Any => 0,
            };
            TensorDesc::new(output.dtype, &output.lengths.iter().map(bound).collect::<Vec<_>>())
        };
        let largest = promises.iter().map(largest).collect::<Result<Vec<_>>>()?;
        let prepared = self.prepare(kind, inputs, &largest)?;
        let mut functions = vec![self.function(&self.entry, self.convention)];
        functions.extend(is_unbounded.then(|| self.function(COPY_ENTRY, Convention::AiCpuHead)));
        let driven = DataDependent { kind, prepared, input_count: inputs.len(), promises, largest };
        Ok(CustomTask { functions, body: Body::Driven(Box::new(driven)), ..CustomTask::nothing() })
    }
}
