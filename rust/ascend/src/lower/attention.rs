use ar_acl_sys::{Library, Operator};
use ar_core::op::{PagedAttention, Rope};
use ar_core::{DType, Result, Signature};

use super::aclnn;
use super::builder::{Builder, float};
use super::matmul::product;
use super::view::Strided;

/// The fused rotation takes head sizes and head counts below these.
const FUSED_HEAD_SIZE: usize = 896;
const FUSED_HEADS: usize = 1000;
/// Attention takes as many tokens at a time as have this many bytes of keys or values.
const GATHERED_BYTES: usize = 64 << 20;

pub(super) fn has_rope(library: &Library, inputs: &[Signature]) -> bool {
    let (fused, length) =
        (Operator::RotaryPositionEmbedding, |x: &Signature| x.dims[1].known().unwrap_or(1));
    let (size, heads) =
        (length(&inputs[2]), length(&inputs[0]).max(length(&inputs[1])) / length(&inputs[2]));
    library.phases(fused).is_some()
        && fused.takes_dtype(inputs[0].dtype)
        && size < FUSED_HEAD_SIZE
        && heads < FUSED_HEADS
}

pub(super) fn rope(
    b: &mut Builder,
    params: &Rope,
    inputs: &[Strided],
    outputs: &[Strided],
) -> Result<()> {
    let [tokens, size] = [0, 1].map(|axis| inputs[2].dims[axis]);
    let [cos, sin] = [2, 3].map(|port| inputs[port].reshaped(&[1, tokens, 1, size]));
    for (x, out) in inputs.iter().zip(outputs).filter(|(x, _)| !x.is_empty()) {
        let [x, out] = [x, out].map(|t| t.reshaped(&[1, tokens, x.dims[1] / size, size]));
        b.call(aclnn::RotaryPositionEmbedding(x, cos, sin, params.interleaved.into(), out))?;
    }
    Ok(())
}

/// The fused attention operators take no float32, and read the lengths from the host, which would
/// tie a plan to one step. So this gathers each token's blocks and masks what lies past its length.
pub(super) fn paged(
    b: &mut Builder,
    params: &PagedAttention,
    inputs: &[Strided],
    out: Strided,
) -> Result<()> {
    let &[query, keys, values, table, lengths] = inputs else { unreachable!("it has five inputs") };
    let ([tokens, heads, key_size], [blocks, block_size, kv_heads]) =
        ([0, 1, 2].map(|axis| query.dims[axis]), [0, 1, 2].map(|axis| keys.dims[axis]));
    let (reach, group, value_size) = (table.dims[1] * block_size, heads / kv_heads, values.dims[3]);
    if reach == 0 || blocks == 0 {
        return b.fill(out, 0);
    }
    let dtype = query.dtype.widened();
    let table = b.clamp(table, 0, blocks as i64 - 1)?;
    let (positions, query) = (b.counting(reach)?, b.cast(query, dtype)?);
    let per_token = reach * (kv_heads * key_size.max(value_size)).max(heads) * dtype.size();
    let at_a_time = (GATHERED_BYTES / per_token).max(1);
    b.through(dtype, out, |b, out| {
        for start in (0..tokens).step_by(at_a_time) {
            let count = at_a_time.min(tokens - start);
            let [query, table, lengths, out] =
                [query, table, lengths, out].map(|t| t.narrowed(0, start, count));
            let mut beyond = b.pair(
                Operator::GeTensor,
                positions,
                lengths.reshaped(&[count, 1]),
                DType::Bool,
                &[count, reach],
            )?;
            if let Some(window) = params.window.filter(|size| size.get() < reach) {
                let size = b.constant(DType::I32, window.get() as i64)?;
                let first = b.pair(
                    Operator::Sub,
                    lengths.reshaped(&[count, 1]),
                    size,
                    DType::I32,
                    &[count, 1],
                )?;
                let before =
                    b.pair(Operator::LtTensor, positions, first, DType::Bool, &[count, reach])?;
                beyond =
                    b.pair(Operator::LogicalOr, beyond, before, DType::Bool, &[count, reach])?;
            }
            let hide = |b: &mut Builder, t: Strided, mask_dims: [usize; 4], value: f64| {
                b.call(aclnn::InplaceMaskedFillScalar(t, beyond.reshaped(&mask_dims), float(value)))
            };
            let context = |b: &mut Builder, cache: Strided| {
                let taken = b.take(cache, 0, table.flat())?;
                Ok::<_, ar_core::Error>(b.cast(taken, dtype)?.reshaped(&[
                    count,
                    reach,
                    kv_heads,
                    cache.dims[3],
                ]))
            };
            let score_dims = [count, kv_heads, group, reach];
            let scores = b.make(dtype, &score_dims, |b, scores| {
                if key_size == 0 {
                    return b.fill(scores, 0);
                }
                let keys = context(b, keys)?.permuted(&[0, 2, 3, 1]);
                let query = query.reshaped(&[count, kv_heads, group, key_size]);
                let raw = b.make(dtype, &score_dims, |b, raw| product(b, query, keys, raw))?;
                b.call(aclnn::Muls(raw, float(params.scale_for(key_size)), scores))
            })?;
            hide(b, scores, [count, 1, 1, reach], f64::NEG_INFINITY)?;
            let weights =
                b.make(dtype, &score_dims, |b, out| b.call(aclnn::Softmax(scores, 3, out)))?;
            // A token of length 0 has NaN weights, and 0 times a NaN left in the cache is NaN too.
            hide(b, weights, [count, 1, 1, reach], 0.0)?;
            let values = context(b, values)?;
            hide(b, values, [count, reach, 1, 1], 0.0)?;
            product(
                b,
                weights,
                values.permuted(&[0, 2, 1, 3]),
                out.reshaped(&[count, kv_heads, group, value_size]),
            )?;
        }
        Ok(())
    })
}
