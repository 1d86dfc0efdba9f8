use ar_acl_sys::Operator;
use ar_core::op::{ArgReduce, ArgReduceFn, Reduce, ReduceFn, Softmax, axis_index};
use ar_core::{DType, Result, Shape};

use super::builder::Arg::{In, Out, Plain};
use super::builder::{Builder, flag, float, int, working_type};
use super::view::Tensor;
use crate::call::Param;

/// `x` as `[outer, length, inner]` with `axes` (ascending) in the middle, and `out` to match.
fn gathered(b: &mut Builder, x: Tensor, axes: &[usize], out: Tensor) -> Result<(Tensor, Tensor)> {
    let rank = x.dims.len();
    let x = match axes {
        [] => x.around(rank..rank),
        [first, .., last] if last - first >= axes.len() => {
            let order: Shape =
                (0..rank).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
            b.contiguous(x.permuted(&order))?.around(rank - axes.len()..rank)
        }
        [first, ..] => x.around(*first..first + axes.len()),
    };
    Ok((x, out.reshaped(&[x.dims[0], x.dims[2]])))
}

pub(super) fn reduce(b: &mut Builder, params: &Reduce, x: Tensor, out: Tensor) -> Result<()> {
    if x.is_empty() {
        return match params.function {
            ReduceFn::Mean => b.call(Operator::InplaceFillScalar, [Out(out), float(f64::NAN)]),
            function => b.fill(out, matches!(function, ReduceFn::Prod | ReduceFn::All).into()),
        };
    }
    let (x, out) = gathered(b, x, &params.axes(x.dims.len())?, out)?;
    // Always one explicit axis: to aclnn an empty list means all of them.
    let middle = Plain(Param::Ints([1].into_iter().collect()));
    let (operator, axis) = match params.function {
        ReduceFn::Sum => (Operator::ReduceSum, middle),
        ReduceFn::Mean => (Operator::Mean, middle),
        ReduceFn::Prod => (Operator::ProdDim, int(1)),
        function => {
            let operator = if matches!(function, ReduceFn::Max | ReduceFn::Any) {
                Operator::Amax
            } else {
                Operator::Amin
            };
            let x = b.cast(x, working_type(operator, x.dtype))?;
            return b.through(x.dtype, out, |b, out| {
                b.call(operator, [In(x), middle, flag(false), Out(out)])
            });
        }
    };
    let (x, out) = (x.signed(), out.signed());
    b.call(operator, [In(x), axis, flag(false), Plain(Param::DType(out.dtype)), Out(out)])
}

pub(super) fn position(b: &mut Builder, params: &ArgReduce, x: Tensor, out: Tensor) -> Result<()> {
    let operator =
        if params.function == ArgReduceFn::Argmax { Operator::ArgMax } else { Operator::ArgMin };
    let (x, out) = gathered(b, x, &params.axes(x.dims.len())?, out)?;
    let x = b.cast(x, working_type(operator, x.dtype))?;
    b.call(operator, [In(x), int(1), flag(false), Out(out)])
}

pub(super) fn softmax(b: &mut Builder, params: &Softmax, x: Tensor, out: Tensor) -> Result<()> {
    b.call(Operator::Softmax, [In(x), int(axis_index(params.axis, x.dims.len())? as i64), Out(out)])
}

fn rows(x: Tensor, width: usize) -> Tensor {
    x.reshaped(&[x.len() / width, width])
}

pub(super) fn rms_norm(b: &mut Builder, eps: f64, inputs: &[Tensor], out: Tensor) -> Result<()> {
    let (weight, width) = (inputs[1], inputs[1].len());
    // We have no use for this output, but it is not optional.
    let scales = b.temporary(DType::F32, &[out.len() / width, 1])?;
    let eps = Plain(Param::Double(eps));
    b.call(
        Operator::RmsNorm,
        [In(rows(inputs[0], width)), In(weight), eps, Out(rows(out, width)), Out(scales)],
    )
}

pub(super) fn layer_norm(b: &mut Builder, eps: f64, inputs: &[Tensor], out: Tensor) -> Result<()> {
    let (weight, width) = (inputs[1], inputs[1].len());
    // These are optional, but how a null output counts in an executor's indices is not documented.
    let column = [out.len() / width, 1];
    let (means, scales) = (b.temporary(out.dtype, &column)?, b.temporary(out.dtype, &column)?);
    let (shape, eps) = (Plain(Param::Ints(weight.dims)), Plain(Param::Double(eps)));
    let (x, out) = (rows(inputs[0], width), rows(out, width));
    b.call(
        Operator::LayerNorm,
        [In(x), shape, In(weight), In(inputs[2]), eps, Out(out), Out(means), Out(scales)],
    )
}
