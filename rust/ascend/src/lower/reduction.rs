use ar_acl_sys::Operator;
use ar_core::op::{AddNorm, ArgReduce, ArgReduceFn, Reduce, ReduceFn, Softmax, axis_index};
use ar_core::{DType, Result, Shape};

use super::aclnn;
use super::builder::{Builder, float, working_type};
use super::view::Strided;

/// `x` as `[outer, length, inner]` with `axes` (ascending) in the middle, and `out` to match.
fn gathered(
    b: &mut Builder,
    x: Strided,
    axes: &[usize],
    out: Strided,
) -> Result<(Strided, Strided)> {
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

pub(super) fn reduce(b: &mut Builder, params: &Reduce, x: Strided, out: Strided) -> Result<()> {
    if x.is_empty() {
        return match params.function {
            ReduceFn::Mean => b.call(aclnn::InplaceFillScalar(out, float(f64::NAN))),
            function => b.fill(out, matches!(function, ReduceFn::Prod | ReduceFn::All).into()),
        };
    }
    let (x, out) = gathered(b, x, &params.axes(x.dims.len())?, out)?;
    // Always one explicit axis: to aclnn an empty list means all of them.
    let (middle, [signed_x, signed_out]) = (&[1], [x, out].map(Strided::signed));
    let dtype = signed_out.dtype;
    let operator = match params.function {
        ReduceFn::Sum => {
            return b.call(aclnn::ReduceSum(signed_x, middle, false, dtype, signed_out));
        }
        ReduceFn::Mean => return b.call(aclnn::Mean(x, middle, false, dtype, out)),
        ReduceFn::Prod => return b.call(aclnn::ProdDim(signed_x, 1, false, dtype, signed_out)),
        ReduceFn::Max | ReduceFn::Any => Operator::Amax,
        ReduceFn::Min | ReduceFn::All => Operator::Amin,
    };
    let x = b.cast(x, working_type(operator, x.dtype))?;
    b.through(x.dtype, out, |b, out| b.call(aclnn::Amax(x, middle, false, out).to(operator)))
}

pub(super) fn position(
    b: &mut Builder,
    params: &ArgReduce,
    x: Strided,
    out: Strided,
) -> Result<()> {
    let operator =
        if params.function == ArgReduceFn::Argmax { Operator::ArgMax } else { Operator::ArgMin };
    let (x, out) = gathered(b, x, &params.axes(x.dims.len())?, out)?;
    let x = b.cast(x, working_type(operator, x.dtype))?;
    b.call(aclnn::ArgMax(x, 1, false, out).to(operator))
}

pub(super) fn softmax(b: &mut Builder, params: &Softmax, x: Strided, out: Strided) -> Result<()> {
    b.call(aclnn::Softmax(x, axis_index(params.axis, x.dims.len())? as i64, out))
}

fn rows(x: Strided, width: usize) -> Strided {
    x.reshaped(&[x.len() / width, width])
}

pub(super) fn rms_norm(b: &mut Builder, eps: f64, inputs: &[Strided], out: Strided) -> Result<()> {
    let (weight, width) = (inputs[1], inputs[1].len());
    let (x, out) = (rows(inputs[0], width), rows(out, width));
    let column = [x.dims[0], 1];
    let is_done = b.attempt(|b| {
        // We have no use for this output, but it is not optional.
        let scales = b.temporary(DType::F32, &column)?;
        b.call_if_taken(aclnn::RmsNorm(x, weight, eps, out, scales))
    })?;
    if is_done {
        return Ok(());
    }
    let wide = x.dtype.widened();
    let (x, weight) = (b.cast(x, wide)?, b.cast(weight, wide)?);
    let squares = b.pair(Operator::Mul, x, x, wide, &x.dims)?;
    let means =
        b.make(wide, &column, |b, out| b.call(aclnn::Mean(squares, &[1], true, wide, out)))?;
    let eps = b.make(wide, &[1], |b, out| b.call(aclnn::InplaceFillScalar(out, float(eps))))?;
    let raised = b.pair(Operator::Add, means, eps, wide, &column)?;
    let scales = b.make(wide, &column, |b, out| b.call(aclnn::Rsqrt(raised, out)))?;
    let normed = b.pair(Operator::Mul, x, scales, wide, &x.dims)?;
    b.through(wide, out, |b, out| b.pair_into(Operator::Mul, normed, weight, out))
}

pub(super) fn add_norm(
    b: &mut Builder,
    params: &AddNorm,
    inputs: &[Strided],
    outs: &[Strided],
) -> Result<()> {
    let (weight, width) = (inputs[2], inputs[2].len());
    let [x, residual, out] = [inputs[0], inputs[1], outs[0]].map(|x| rows(x, width));
    let sum =
        outs.get(1).map_or_else(|| b.temporary(x.dtype, &x.dims), |&sum| Ok(rows(sum, width)))?;
    let scales = b.temporary(DType::F32, &[x.dims[0], 1])?;
    if !params.is_centered {
        return b
            .call_if_taken(aclnn::AddRmsNorm(x, residual, weight, params.eps, out, scales, sum));
    }
    let means = b.temporary(DType::F32, &scales.dims)?;
    b.call_if_taken(aclnn::AddLayerNorm(
        x, residual, weight, inputs[3], None, params.eps, true, out, means, scales, sum,
    ))
}

pub(super) fn layer_norm(
    b: &mut Builder,
    eps: f64,
    inputs: &[Strided],
    out: Strided,
) -> Result<()> {
    let (weight, width) = (inputs[1], inputs[1].len());
    // These are optional, but how a null output counts in an executor's indices is not documented.
    let column = [out.len() / width, 1];
    let (means, scales) = (b.temporary(out.dtype, &column)?, b.temporary(out.dtype, &column)?);
    let (x, out) = (rows(inputs[0], width), rows(out, width));
    b.call(aclnn::LayerNorm(
        x,
        &weight.dims,
        Some(weight),
        Some(inputs[2]),
        eps,
        out,
        Some(means),
        Some(scales),
    ))
}
