use ar_core::op::{Concat, Slice, axis_index};
use ar_core::{DType, Result, Shape};

use super::aclnn;
use super::builder::Builder;
use super::view::Strided;

/// Strides cannot be negative, so a backward slice is taken forwards and then flipped.
pub(super) fn slice(b: &mut Builder, params: &Slice, mut x: Strided, out: Strided) -> Result<()> {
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
    // bfloat16 would go to the AI CPU.
    let [x, out] =
        [x, out].map(|t| if t.dtype == DType::BF16 { t.bits_as(DType::F16) } else { t.signed() });
    b.call(aclnn::Flip(x, &flipped, out))
}

pub(super) fn concat(
    b: &mut Builder,
    params: &Concat,
    parts: &[Strided],
    out: Strided,
) -> Result<()> {
    let parts = parts.iter().filter(|part| !part.is_empty()).map(|part| part.signed()).collect();
    b.call(aclnn::Cat(parts, axis_index(params.axis, out.dims.len())? as i64, out.signed()))
}
