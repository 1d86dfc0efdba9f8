"""Converters of ONNX Runtime's attention operators."""

from itertools import accumulate
from typing import Any

import numpy as np

from ... import ops
from ..._graph.value import Value
from ..._native import UnsupportedError
from ...ops.selection import positions
from ...ops.shapes import length_of
from ..values import Constant, as_type, fixed_lengths, larger, lengths, number
from .converters import converts, first

Maybe = Value | None


def _refuse(**given: object) -> None:
    for name, setting in given.items():
        if isinstance(setting, Value) or setting:
            raise UnsupportedError(f"this form, with {name}")


def _by_head(x: Value, heads: int) -> Value:
    """From `[batch, positions, heads * size]` to `[batch, heads, positions, size]`."""
    if x.ndim == 4:
        return x
    (width,) = fixed_lengths(x, [2])
    return ops.swapaxes(ops.reshape(x, [*lengths(x, [0, 1]), heads, width // heads]), 1, 2)


def _joined(x: Value) -> Value:
    batch, heads, count, size = lengths(x)
    return ops.reshape(ops.swapaxes(x, 1, 2), [batch, count, heads * size])


def _parts(x: Value, widths: list[int]) -> list[Value]:
    return ops.split(x, list(accumulate(widths[:-1])), -1)


def _attended(
    tensors: list[Value], mask: Maybe, bias: Maybe, is_causal: int, hidden: float, scale: float
) -> Value:
    """`mask` has each sequence's length, or is 0 for the keys to hide."""
    query, key, value = tensors
    count, keys = length_of(query, 2), positions(key.graph, length_of(key, 2))
    if mask is not None:
        batch = length_of(query, 0)
        if mask.ndim == 1:
            # Any further numbers are where the sequences start.
            starts = ops.concatenate([mask[batch:], mask * 0])[:batch]
            mask = (keys < mask[:batch][:, None]) & (keys >= starts[:, None])
        _refuse(**{"a mask of 4 axes": mask.ndim > 3})
        seen = ops.expand_dims(mask != 0, [1, 2] if mask.ndim == 2 else 1)
        added = ops.where(seen, np.zeros((), query.dtype), np.array(hidden, query.dtype))
        bias = added if bias is None else bias + added
    if is_causal:
        earlier = positions(key.graph, count)[:, None] + (length_of(key, 2) - count) >= keys
        bias = earlier if bias is None else ops.where(earlier, bias, -np.inf)
    return _joined(ops.attention(query, key, value, bias, scale=scale or None))


@converts("com.microsoft.Attention")
def _attention(
    x: Value,
    weight: Value,
    bias: Maybe = None,
    mask: Maybe = None,
    past: Maybe = None,
    added: Maybe = None,
    past_length: Maybe = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    mask_filter_value: float = -10000,
    scale: float = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
) -> list[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths = qkv_hidden_sizes or [fixed_lengths(weight, [1])[0] // 3] * 3
    query, *rest = (
        _by_head(y, num_heads)
        for y in _parts(x @ weight if bias is None else x @ weight + bias, widths)
    )
    rest = [y if past is None else ops.concatenate([past[at], y], 2) for at, y in enumerate(rest)]
    y = _attended([query, *rest], mask, added, unidirectional, mask_filter_value, scale)
    return [y, ops.stack(rest)] if outputs > 1 else [y]


@converts("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    *inputs: Any,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
    outputs: int,
) -> list[Value]:
    query, key, value, bias, mask, added, *past, past_length, beams = first(10, inputs)
    _refuse(
        packing=value is None,
        past_sequence_length=past_length,
        cache_indirection=beams,
        qk=outputs > 3,
    )
    tensors = [query, key, value]
    if bias is not None:
        (width,) = fixed_lengths(query, [2])
        biases = _parts(bias, [width] * 3)
        tensors = [x if x.ndim == 4 else x + y for x, y in zip(tensors, biases, strict=True)]
    query, *rest = (_by_head(x, num_heads) for x in tensors)
    rest = [y if x is None else ops.concatenate([x, y], 2) for x, y in zip(past, rest, strict=True)]
    return [
        _attended([query, *rest], mask, added, unidirectional, mask_filter_value, scale),
        *rest,
    ][:outputs]


def _rotated(x: Value, at: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """`x` is by head, and `at` is `[batch, positions]`."""
    (half,), (size,) = fixed_lengths(cos, [1]), fixed_lengths(x, [3])
    cos, sin = (as_type(ops.take(table, at, 0), x.dtype)[:, None] for table in (cos, sin))
    a, b = (
        (x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2])
        if interleaved
        else (x[..., :half], x[..., half : 2 * half])
    )
    y = ops.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    y = ops.reshape(y, [*lengths(x, range(3)), 2 * half])
    return y if 2 * half == size else ops.concatenate([y, x[..., 2 * half :]], -1)


@converts("com.microsoft.RotaryEmbedding")
def _rotary(
    x: Value,
    at: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:
    _refuse(scale=scale != 1, is_packed_batching=is_packed_batching)
    heads = _by_head(x, num_heads or fixed_lengths(x, [-1])[0] // (2 * fixed_lengths(cos, [1])[0]))
    if at.ndim < 2:
        at = (at + positions(x.graph, length_of(heads, 2)))[None]
    y = _rotated(heads, at, cos, sin, interleaved)
    return y if x.ndim == 4 else _joined(y)


def _stored(past: Maybe, new: Value, places: Value, room: Any) -> Value:
    """A cache of `room` positions. Each has its place in `new`, or a negative one if it is past."""
    batch, heads, count, size = lengths(new)
    at = ops.broadcast_to(ops.clip(places, 0, count - 1), [batch, heads, room, size])
    y = ops.where(places < count, ops.take_along_axis(new, at, 2), 0)
    if past is None:
        return y
    blank = ops.broadcast_to(
        Constant(new.graph, np.zeros((), new.dtype)),
        [batch, heads, room - length_of(past, 2), size],
    )
    return ops.where(places < 0, ops.concatenate([past, blank], 2), y)


@converts("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    softcap: float = 0,
    smooth_softmax: int = 0,
    outputs: int,
) -> list[Value]:
    query, key, value, past_key, past_value, last, total, cos, sin, at, bias, *rest = first(
        max(11, len(inputs)), inputs
    )
    further = any(x is not None for x in rest) or outputs > 3
    _refuse(
        softcap=softcap, smooth_softmax=smooth_softmax > 0, **{"further inputs or outputs": further}
    )
    counts = num_heads, kv_num_heads, kv_num_heads
    if key is None:
        size = fixed_lengths(query, [2])[0] // sum(counts)
        query, key, value = _parts(query, [count * size for count in counts])
    query, key, value = map(_by_head, (query, key, value), counts)
    count, total = length_of(query, 2), number(total.astype("int64"))
    last = last.astype("int64").reshape(-1, 1, 1, 1)
    # A first prompt may be padded on the right.
    start = ops.where(total == count, 0, last + 1 - count)
    own = start + positions(query.graph, count)[:, None]
    if do_rotary:
        at = own[:, 0, :, 0] if at is None else at
        query, key = (_rotated(x, at, cos, sin, rotary_interleaved) for x in (query, key))
    room = total if past_key is None else larger(total, length_of(past_key, 2))
    keys = positions(query.graph, room)
    key, value = (
        _stored(x, y, keys[:, None] - start, room)
        for x, y in ((past_key, key), (past_value, value))
    )
    seen = (keys <= own) & (keys <= last)
    seen = seen & (own - keys < local_window_size) if local_window_size > 0 else seen
    mask = seen if bias is None else ops.where(seen, bias, -np.inf)
    return [_joined(ops.attention(query, key, value, mask, scale=scale or None)), key, value][
        :outputs
    ]
