"""The maths that ATB's two attention operators share, and its rounding."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array
from ..binfile import StoredTensor
from ..value import Value
from .engine import FLOAT64
from .masks import Bias
from .recorded import Expected, Recorded, Unchecked, limits

_SCORES_AT_ONCE = 1 << 20
_KEY_STEP = 32


@dataclass
class Sequence:
    """Queries that attend to the same keys. Each array is `[positions, heads, head size]`."""

    queries: Array
    keys: Array
    values: Array
    bias: Bias
    scales: Any = 1.0
    """A further factor on each query's scores."""


def _weights(
    queries: Value, keys: Value, bias: Value, scales: Value, clamp: tuple[float, float] | None
) -> tuple[Value, Value]:
    """Scores and probabilities. The axes are KV heads, the heads that share one, queries, keys."""
    scores = (queries @ ops.swapaxes(keys, -1, -2)).astype(bias.dtype) * scales
    scores = (scores if clamp is None else ops.clip(scores, *clamp)) + bias
    return scores, ops.softmax(scores)


def _attend(
    queries: Value, keys: Value, values: Value, bias: Value, scales: Value, clamp: Any
) -> Value:
    return _weights(queries, keys, bias, scales, clamp)[1].astype(values.dtype) @ values


def _lengths(x: Value) -> Value:
    return ops.sqrt(ops.sum(x * x, -1, keepdims=True))


def _attend_with_slack(
    queries: Value,
    keys: Value,
    values: Value,
    bias: Value,
    scales: Value,
    clamp: Any,
    rounding: tuple[float, float, float],
) -> tuple[Value, Value]:
    """Scores and probabilities may each be rounded. Different keys' errors add as squares."""
    (eps, summing, tiny), (scores, weights) = rounding, _weights(queries, keys, bias, scales, clamp)
    mixed, squares = weights @ values, values * values
    terms = _lengths(queries) * abs(scales) * ops.swapaxes(_lengths(keys), -1, -2)
    largest = ops.max(scores, -1, keepdims=True)
    moved = eps * (1.5 * abs(scores) + abs(bias) + largest - scores) + summing * terms
    moved = ops.square(weights * (ops.exp(ops.minimum(moved, 20)) - 1))
    moved = ops.where(weights > 0, moved, 0)
    # A score's error moves the result towards its own value, or away.
    spread = moved @ squares - mixed * (
        2 * (moved @ values) - mixed * ops.sum(moved, -1, keepdims=True)
    )
    rounded = ops.square(ops.where(weights > 0, 2 * eps * weights + tiny, 0)) @ squares
    return mixed, ops.sqrt(abs(spread)) + ops.sqrt(rounded)


def _by_kv_head(x: Any, kv_heads: int) -> Any:
    return x.reshape(kv_heads, len(x) // kv_heads, *x.shape[1:])


def attend(
    op: Recorded, sequences: Iterable[Sequence], scale: float, clamp: Any = None
) -> Expected:
    """The sequences' results, one after another, as `[tokens, heads, head size]`."""
    results: list[Array] = []
    slacks: list[Array] = []
    wide = FLOAT64 if op.run.is_reference else np.dtype("float32")
    for sequence in sequences:
        (count, heads, depth), (length, kv_heads, _) = sequence.queries.shape, sequence.keys.shape
        if heads % kv_heads:
            raise Unchecked(f"{heads} heads cannot share {kv_heads} KV heads")
        # Lengths in steps, so that a decoder's graphs recur.
        padding = -length % _KEY_STEP if length else _KEY_STEP
        keys, values = (
            np.concatenate([x, np.zeros((padding, *x.shape[1:]), x.dtype)]).swapaxes(0, 1)[:, None]
            for x in (sequence.keys, sequence.values)
        )
        step = max(16, _SCORES_AT_ONCE // (heads * (length + padding)))
        for rows in np.split(np.arange(count), range(step, count, step)) if count else []:
            bias = np.full((heads, len(rows), length + padding), -np.inf, wide)
            bias[..., :length] = sequence.bias(rows)
            scales = (scale * np.broadcast_to(sequence.scales, count)[rows, None]).astype(wide)
            queries = _by_kv_head(sequence.queries[rows].swapaxes(0, 1), kv_heads)
            arrays = queries, keys, values, _by_kv_head(bias, kv_heads), scales
            if op.run.is_reference:
                rounding = op.eps, op.summing(depth, 1, 1), limits(op.dtype)[2]
                result, slack = op.run(_attend_with_slack, *arrays, clamp=clamp, rounding=rounding)
                slack += op.summing(
                    length, np.abs(values).max(2, keepdims=True).astype(wide), abs(result)
                )
            else:
                result = slack = op.run(_attend, *arrays, clamp=clamp)
            # What a query that sees no key gives is not defined.
            is_blind = _by_kv_head(np.isneginf(bias).all(-1, keepdims=True), kv_heads)
            for parts, part in (results, result), (slacks, np.where(is_blind, np.inf, slack)):
                parts.append(part.reshape(heads, len(rows), -1).swapaxes(0, 1))
    if not results:
        raise Unchecked("it has no tokens")
    return Expected(np.concatenate(results), 2, lambda: np.concatenate(slacks))


def head_counts(op: Recorded) -> tuple[int, int]:
    heads = op.param("headNum", int)
    return heads, op.param("kvHeadNum", 0) or heads


def check_all_run(op: Recorded, ports: dict[str, StoredTensor]) -> None:
    if "batchRunStatus" in ports and not op.read(ports["batchRunStatus"]).all():
        raise Unchecked("batchRunStatus switches some of its sequences off")


def context(cache: Array, blocks: Array, length: int) -> Array:
    used = blocks[: -(-length // cache.shape[1])]
    if length < 0 or len(used) * cache.shape[1] < length or (used < 0).any():
        raise Unchecked(f"its block table does not hold a context of {length}")
    return cache[used].reshape(len(used) * cache.shape[1], *cache.shape[2:])[:length]
