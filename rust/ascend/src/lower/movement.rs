use ar_acl_sys::Operator;
use ar_core::op::{Concat, Slice, axis_index};
use ar_core::{Result, Shape};

use super::builder::Arg::{In, Out, Plain};
use super::builder::Builder;
use super::view::Tensor;
use crate::call::Param;

/// Strides cannot be negative, so a backward slice is taken forwards and then flipped.
pub(super) fn slice(b: &mut Builder, params: &Slice, mut x: Tensor, out: Tensor) -> Result<()> {
    let mut flipped = Shape::new();
    for (axis, slice) in params.slices.iter().enumerate() {
        let (mut start, count) = slice.resolve(x.dims[axis])?;
        let step = if count > 1 { slice.step().unsigned_abs() as usize } else { 1 };
        if count > 1 && slice.step() < 0 {
            start -= (count - 1) * step;
            flipped.push(axis);
        }
        x = x.stepped(axis, start, count, step);
    }
    if flipped.is_empty() {
        return b.copy(out, x);
    }
    b.call(Operator::Flip, [In(x.signed()), Plain(Param::Ints(flipped)), Out(out.signed())])
}

pub(super) fn concat(
    b: &mut Builder,
    params: &Concat,
    parts: &[Tensor],
    out: Tensor,
) -> Result<()> {
    let (axis, mut start) = (axis_index(params.axis, out.dims.len())?, 0);
    for &part in parts {
        b.copy(out.narrowed(axis, start, part.dims[axis]), part)?;
        start += part.dims[axis];
    }
    Ok(())
}
