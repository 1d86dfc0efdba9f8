//! Rotary embeddings, the paged KV cache and attention over it, with ATB's operands.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::composite::rotated;
use super::inference::{axes, first_outside, floats, has_dtype, same, same_dims};
use super::{Inference, Operator, Outputs, Term};
use crate::{DType, Dim, Error, Result, TensorDesc, bail, ensure};

const CACHE_LAYOUT: &str = "[blocks, block size, KV heads, head size]";

/// Rotates each head of `query` and `key`. The optional last input is ATB's sequence lengths,
/// which do not affect the result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    /// Whether adjacent elements pair up, instead of the two halves of a head.
    pub interleaved: bool,
    /// A promise that the two elements of a pair have the same angle.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_equal_pairs: bool,
}

impl Operator for Rope {
    fn type_name(&self) -> &'static str {
        "ApplyRotaryPosEmb"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let ([query, key, cos, sin], lengths) = cx.with_optional()?;
        floats("query", query)?;
        for (port, value) in [("key", key), ("cos", cos), ("sin", sin)] {
            has_dtype(port, value, query.dtype)?;
        }
        if let Some(lengths) = lengths {
            has_dtype("seq_lens", lengths, DType::I32)?;
        }
        same_dims("the shapes of cos and sin", &cos.dims, &sin.dims)?;
        let [tokens, head_size] = axes("cos", cos, "[tokens, head size]")?;
        if let Dim::Known(size) = head_size {
            ensure!(
                size > 0 && size % 2 == 0,
                "the head size must be even and above 0, not {size}"
            );
        }
        for (port, value) in [("query", query), ("key", key)] {
            let [rows, width] = axes(port, value, "[tokens, heads * head size]")?;
            same("the token counts", rows, tokens)?;
            if let (Dim::Known(width), Dim::Known(size)) = (width, head_size) {
                ensure!(width % size == 0, "{port} is {width} wide, not whole heads of {size}");
            }
        }
        Ok(smallvec![*query, *key])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let [tokens, size] = [0, 1].map(|axis| inputs[2].shape()[axis]);
        // The last two axes are each pair, and the pairs or their members.
        let last = if self.interleaved { [size / 2, 2, 1] } else { [1, 2, size / 2] };
        let paired = |x: Term<'a>| {
            let heads = x.shape()[1] / size;
            x.reshape(&[&[tokens, heads][..], &last].concat())
        };
        let rotate = |&x: &Term<'a>| {
            let rotated = rotated(paired(x), paired(inputs[2]), paired(inputs[3]), 3);
            rotated.reshape(&x.shape())
        };
        Some(inputs[..2].iter().map(rotate).collect())
    }
}

/// Stores each token's key and value in its cache slot. A negative slot is skipped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReshapeAndCache {}

impl Operator for ReshapeAndCache {
    fn type_name(&self) -> &'static str {
        "ScatterPaKvCache"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [key, value, key_cache, value_cache, slots] = cx.exactly()?;
        has_dtype("slots", slots, DType::I32)?;
        has_dtype("value", value, key.dtype)?;
        let [tokens] = axes("slots", slots, "[tokens]")?;
        for (port, cache_port, new, cache) in
            [("key", "key_cache", key, key_cache), ("value", "value_cache", value, value_cache)]
        {
            has_dtype(cache_port, cache, new.dtype)?;
            let [rows, head @ ..] = axes::<3>(port, new, "[tokens, KV heads, head size]")?;
            let [_, _, cached_head @ ..] = axes::<4>(cache_port, cache, CACHE_LAYOUT)?;
            same("the token counts", rows, tokens)?;
            same_dims("the heads of the new tokens and of the cache", &head, &cached_head)?;
        }
        same_dims("the caches' blocks", &key_cache.dims[..2], &value_cache.dims[..2])?;
        Ok(smallvec![*key_cache, *value_cache])
    }

    fn checked_inputs(&self, _: &[TensorDesc]) -> &'static [usize] {
        &[4]
    }

    fn check_values(&self, inputs: &[TensorDesc], contents: &[&[u8]]) -> Result<()> {
        let capacity = inputs[2].shape()[..2].iter().product::<usize>() as i64;
        match first_outside(DType::I32, contents[0], ..capacity) {
            Some((token, slot)) => {
                bail!("slot {slot} of token {token} is outside a cache of {capacity} slots")
            }
            None => Ok(()),
        }
    }

    fn in_place(&self) -> &'static [usize] {
        &[2, 3]
    }
}

/// Each token attends to the first `context_lens[token]` positions of its blocks. A table of one
/// row serves all tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PagedAttention {
    /// `None` is one over the square root of the head size.
    pub scale: Option<f64>,
    /// If given, a token sees only that many of its last positions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<std::num::NonZeroUsize>,
    /// A promise that no context is empty, and that the caches are finite past the contexts too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub assume_finite: bool,
}

impl PagedAttention {
    pub const MAX_HEAD_SIZE: usize = 1024;

    pub fn scale_for(&self, head_size: usize) -> f64 {
        self.scale.unwrap_or(1.0 / (head_size.max(1) as f64).sqrt())
    }
}

impl Operator for PagedAttention {
    fn type_name(&self) -> &'static str {
        "IncreFlashAttention"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [query, key_cache, value_cache, block_table, context_lens] = cx.exactly()?;
        floats("query", query)?;
        has_dtype("key_cache", key_cache, query.dtype)?;
        has_dtype("value_cache", value_cache, query.dtype)?;
        has_dtype("block_table", block_table, DType::I32)?;
        has_dtype("context_lens", context_lens, DType::I32)?;
        let [tokens, heads, head_size] = axes("query", query, "[tokens, heads, head size]")?;
        let [key_axes @ .., key_size] = axes::<4>("key_cache", key_cache, CACHE_LAYOUT)?;
        let [value_axes @ .., value_size] = axes::<4>("value_cache", value_cache, CACHE_LAYOUT)?;
        let [table_rows, _] = axes("block_table", block_table, "[tokens, most blocks]")?;
        let [length_count] = axes("context_lens", context_lens, "[tokens]")?;
        same_dims("the caches' blocks and heads", &key_axes, &value_axes)?;
        same("the head sizes of query and key_cache", head_size, key_size)?;
        if table_rows.known().is_some_and(|rows| rows != 1) {
            same("the token counts of query and block_table", tokens, table_rows)?;
        }
        same("the token counts of query and context_lens", tokens, length_count)?;
        if let (Dim::Known(heads), Dim::Known(kv_heads)) = (heads, key_axes[2]) {
            ensure!(
                kv_heads > 0 && heads % kv_heads == 0,
                "{heads} query heads cannot share {kv_heads} KV heads evenly"
            );
        }
        let limit = Self::MAX_HEAD_SIZE;
        if [key_size, value_size].iter().any(|size| size.known() > Some(limit)) {
            return Err(Error::unsupported(format_args!("the head size is at most {limit}")));
        }
        Ok(smallvec![query.with_dims([tokens, heads, value_size].into_iter().collect())])
    }

    fn checked_inputs(&self, _: &[TensorDesc]) -> &'static [usize] {
        &[3, 4]
    }

    /// Entries of the table past a token's context may hold anything.
    fn check_values(&self, inputs: &[TensorDesc], contents: &[&[u8]]) -> Result<()> {
        let (blocks, block_size) = (inputs[1].shape()[0] as i64, inputs[1].shape()[1]);
        let most_blocks = inputs[3].shape()[1];
        let reach = most_blocks.saturating_mul(block_size).min(i32::MAX as usize) as i64;
        if let Some((token, length)) = first_outside(DType::I32, contents[1], 0..=reach) {
            bail!(
                "context length {length} of token {token} is not in 0 to {reach}, which its blocks hold"
            );
        }
        for (token, &length) in bytemuck::cast_slice::<u8, i32>(contents[1]).iter().enumerate() {
            let used = (length as usize).div_ceil(block_size.max(1));
            let row = &contents[0][4 * (token % inputs[3].shape()[0]) * most_blocks..][..4 * used];
            if let Some((_, block)) = first_outside(DType::I32, row, 0..blocks) {
                bail!("block {block} of token {token} is outside a cache of {blocks} blocks");
            }
        }
        Ok(())
    }
}
