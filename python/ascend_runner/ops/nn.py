"""Matrix products, norms and attention. Apart from `matmul`, they convert no dtypes."""

import numpy as np

from .._arrays import BOOL
from .._graph.value import Value
from .._native import Error, UnsupportedError
from ._operands import Operand, apply, apply_many, as_value, graph_of, operator, promote_for
from .elementwise import astype
from .selection import positions
from .shapes import expand_dims, length_of, squeeze


@operator
def matmul(x: Operand, y: Operand) -> Value:
    """As `numpy.matmul`. Half types accumulate in float32."""
    x, y = promote_for(np.matmul, x, y)
    if x.dtype == BOOL:
        return astype(matmul(astype(x, "float32"), astype(y, "float32")), BOOL)
    if 0 in (x.ndim, y.ndim):
        raise Error(f"given {x!r} and {y!r}, expected at least one axis in each")
    added = [axis for axis, operand in ((-2, x), (-1, y)) if operand.ndim == 1]
    left = expand_dims(x, 0) if x.ndim == 1 else x
    right = expand_dims(y, 1) if y.ndim == 1 else y
    product = apply("MatMul", left, right, transpose_b=False)
    return squeeze(product, added) if added else product


@operator
def linear(x: Value, weight: Operand, bias: Operand | None = None) -> Value:
    """`x @ weight.T + bias`, for a weight stored as `[outputs, inputs]`."""
    if isinstance(x, Value) and x.ndim == 1:
        return squeeze(linear(expand_dims(x, 0), weight, bias), -2)
    return apply("MatMul", x, weight, *([] if bias is None else [bias]), transpose_b=True)


@operator
def softmax(x: Value, axis: int = -1) -> Value:
    return apply("Softmax", x, axis=axis)


@operator
def rms_norm(x: Value, weight: Operand, eps: float = 1e-5) -> Value:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis."""
    return apply("RmsNorm", x, weight, eps=eps)


@operator
def layer_norm(x: Value, weight: Operand, bias: Operand, eps: float = 1e-5) -> Value:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis."""
    return apply("LayerNorm", x, weight, bias, eps=eps)


@operator
def rope(
    query: Value,
    key: Value,
    cos: Operand,
    sin: Operand,
    seq_lens: Operand | None = None,
    *,
    interleaved: bool = False,
) -> tuple[Value, Value]:
    """Rotate each head of `query` and `key`, which are `[tokens, heads * head size]`.

    `cos` and `sin` are `[tokens, head size]`. The halves of a head pair up, or if `interleaved`
    its neighbours. `seq_lens` has no effect; it is there for dumps that line up with ATB's.
    """
    lengths = [] if seq_lens is None else [seq_lens]
    query, key = apply_many("Rope", query, key, cos, sin, *lengths, interleaved=interleaved)
    return query, key


@operator
def attention(
    query: Value,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Value:
    """As PyTorch's `scaled_dot_product_attention`, for `[batch, heads, positions, head size]`.

    A bool `mask` is true where a query sees a key. Any other is added to the scores. Several query
    heads may share a head of `key` and `value`. A query that sees no key gives 0.
    """
    graph = graph_of(query, key, value)
    tensors = query, key, _ = [as_value(graph, x) for x in (query, key, value)]
    if {x.ndim for x in tensors} != {4}:
        raise Error(f"given {tensors}, expected [batch, heads, positions, head size] for each")
    (_, heads, _, size), shared = query.shape, key.shape[1]
    if scale is None and not isinstance(size, int):
        raise UnsupportedError(f"given {query!r}, whose head size is dynamic; give the scale")
    added = None if mask is None else as_value(graph, mask)
    seen, added = (added, None) if added is not None and added.dtype == BOOL else (None, added)
    if is_causal:
        rows, columns = (positions(graph, length_of(x, 2)) for x in (query, key))
        earlier = expand_dims(rows, 1) >= columns
        seen = earlier if seen is None else seen & earlier
    is_grouped = isinstance(heads, int) and isinstance(shared, int) and 0 < shared < heads
    return apply(
        "Attention",
        *tensors,
        *(x for x in (seen, added) if x is not None),
        scale=max(int(size or 1), 1) ** -0.5 if scale is None else scale,
        orders=[[0, 1, 2, 3]] * 4,
        group=int(heads or 1) // int(shared or 1) if is_grouped else 1,
        hiding=None if seen is None else {"when": False, "fill": None},
        has_bias=False,
        has_mask=added is not None,
        zeroes_nan=mask is not None,
    )


@operator
def paged_attention(
    query: Value,
    key_cache: Operand,
    value_cache: Operand,
    block_table: Operand,
    context_lens: Operand,
    scale: float | None = None,
    window: int | None = None,
    *,
    assume_finite: bool = False,
) -> Value:
    """Let each token attend to the first `context_lens[token]` positions of its cache blocks.

    `query` is `[tokens, heads, head size]`, and the caches are
    `[blocks, block size, KV heads, head size]`. Position `p` of a token lies in block
    `block_table[token, p // block size]`. `scale` defaults to `1 / sqrt(head size)`. With a
    `window`, a token sees only that many of its last positions. A table of one row serves all
    tokens, as for a prompt.

    `assume_finite` promises that no context is empty, and that the caches hold no NaN or infinity
    past the contexts either. An NPU needs that for its fused kernel.
    """
    operands = (query, key_cache, value_cache, block_table, context_lens)
    return apply(
        "PagedAttention", *operands, scale=scale, window=window, assume_finite=assume_finite
    )
