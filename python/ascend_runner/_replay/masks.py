"""ATB's attention masks, as what they add to the scores."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array, is_float
from .._dumps.binfile import StoredTensor
from .recorded import Recorded
from .tiles import TILE, boxes

BFLOAT16_MASKED = -3e38
"""What a 1 in a bfloat16 mask stands for."""

Bias = Callable[[slice, Array], Any]
"""From some heads and some of a sequence's queries to what broadcasts to `[those, those, keys]`."""


def _hidden_unless(is_seen: Any) -> Array:
    return np.where(is_seen, 0, -np.inf)


def up_to(lengths: Array, window: int = 0) -> Bias:
    """Each query sees its own number of keys, or the last `window` of those."""
    keys = np.arange(lengths.max())

    def bias(_: slice, rows: Array) -> Array:
        behind = lengths[rows, None] - keys
        return _hidden_unless((behind > 0) & (behind <= (window or len(keys))))

    return bias


def read(op: Recorded, stored: StoredTensor, batches: int, heads: int | None) -> Array:
    """`heads` is for ALiBi, whose blocked mask has batches and heads on one axis."""
    shape = stored.shape
    mask = op.read(stored, (shape[0], shape[2], shape[1] * 16) if len(shape) == 4 else None)
    is_joined = heads is not None and mask.ndim == 3 and len(mask) == batches * heads
    return mask.reshape(batches, -1, *mask.shape[1:]) if is_joined else mask


def is_zeros_and_ones(mask: Array) -> bool:
    tiles = (mask[box] for box in boxes(mask.shape, TILE))
    return all(((tile == 0) | (tile == 1)).all() for tile in tiles)


def given(mask: Array, factor: float, by_head: bool, batch: int, first: int, length: int) -> Bias:
    """One sequence's part of a mask tensor, whose rows for it start at `first`."""
    if mask.ndim == 3:
        mask = mask[None] if by_head else mask[:, None]
    own = mask[None] if mask.ndim == 2 else mask[batch if len(mask) > 1 else 0]

    def bias(heads: slice, rows: Array) -> Any:
        # One row serves every query.
        cells = own[
            heads if len(own) > 1 else slice(1), (first + rows) * (own.shape[1] > 1), :length
        ]
        # In a mask of integers, any but 0 hides a cell.
        return cells.astype(float) * factor if is_float(own.dtype) else _hidden_unless(cells == 0)

    return bias


def causal(
    count: int,
    length: int,
    window: int = 0,
    slopes: Any = None,
    kind: int = 0,
    first: int | None = None,
) -> Bias:
    """The queries are the last `count` positions, or those from `first`.

    `kind` is SelfAttention's maskType.
    """

    def bias(heads: slice, rows: Array) -> Any:
        ahead = np.arange(length) - ((length - count if first is None else first) + rows[:, None])
        hidden = _hidden_unless((ahead <= 0) & (ahead > -(window or math.inf)))
        if slopes is None:
            return hidden
        distance = {4: ahead, 5: -np.sqrt(abs(ahead)), 6: np.arange(length)}[kind]
        # Distance always lowers a score. Either the mask or the slopes may carry that sign.
        return hidden + abs(slopes.astype(float).reshape(-1, 1, 1)[heads]) * distance

    return bias


def row_readings(mask: Array | None, counts: list[int], lengths: list[int]) -> list[list[int]]:
    """Where each sequence's rows may start: at the top, or at its queries' positions."""
    readings = [[0] * len(counts), [n - count for count, n in zip(counts, lengths, strict=True)]]
    fits = mask is not None and mask.shape[-2] >= max(lengths) and readings[0] != readings[1]
    return readings if fits else readings[:1]


def unmasked(_: slice, __: Array) -> float:
    return 0
