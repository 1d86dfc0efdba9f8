//! Users' kernels, and the operators that serve them.

use std::sync::Arc;

use ar_acl_sys::*;
use ar_core::device::{Lowering, Operand};
use ar_core::layout::Layout;
use ar_core::op::{Direction, Memcpy, TransData};
use ar_core::task::CustomTask;
use ar_core::{Format, Op, Result, TensorDesc};

use super::builder::Builder;
use super::kernel::NpuKernel;
use super::view::Strided;
use crate::acl::binary::DeviceFunction;
use crate::acl::context::Current;

pub(super) fn lower(
    cx: &Current,
    op: &Op,
    task: Arc<CustomTask>,
    ports: [usize; 2],
) -> Result<Lowering> {
    let find = |function| DeviceFunction::find(cx, function, op.type_name());
    let functions = task.functions.iter().map(find).collect::<Result<_>>()?;
    let kernel = NpuKernel::Custom { task: task.clone(), functions };
    Ok(Lowering::of_custom(op, ports, task, Arc::new(kernel)))
}

pub(super) fn trans_data(
    b: &mut Builder,
    params: &TransData,
    [source, target]: [&TensorDesc; 2],
    x: Strided,
    out: Strided,
) -> Result<()> {
    let to_logical = params.target == Format::ND;
    if target.bytes() > source.bytes() {
        b.fill(out.flat(), 0)?;
    }
    for part in Layout::of(if to_logical { source } else { target }, None)?.parts() {
        let (from, to) =
            if to_logical { (part.stored, part.logical) } else { (part.logical, part.stored) };
        b.copy(out.strided(part.dims, to), x.strided(part.dims, from))?;
    }
    Ok(())
}

pub(super) fn memcpy(b: &mut Builder, params: &Memcpy, source: Strided) -> Result<()> {
    let target = Operand::Output(0);
    match params.direction {
        Direction::HostToDevice => b.memcpy(target, source.operand, ACL_MEMCPY_HOST_TO_DEVICE),
        Direction::DeviceToHost => b.memcpy(target, source.operand, ACL_MEMCPY_DEVICE_TO_HOST),
        Direction::DeviceToDevice => b.memcpy(target, source.operand, ACL_MEMCPY_DEVICE_TO_DEVICE),
        // A stream cannot make this copy in one step.
        Direction::HostToHost => {
            let between = b.temporary(source.dtype, &source.dims)?.operand;
            b.memcpy(between, source.operand, ACL_MEMCPY_HOST_TO_DEVICE);
            b.memcpy(target, between, ACL_MEMCPY_DEVICE_TO_HOST);
        }
    }
    Ok(())
}
