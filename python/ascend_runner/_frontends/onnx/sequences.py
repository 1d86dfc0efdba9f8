"""Converters of sequences and optionals, which exist only while a graph is built."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ... import ops
from ..._graph.value import Value
from ..._native import Error
from ...ops.selection import guarded
from ...ops.shapes import length_of
from ..values import along, contents, fixed_lengths, numbers
from .converters import CONVERTERS, NOTHING, Items, converts


def _place(items: Items, position: Value | None, spare: int = 0) -> int:
    """`spare` is 1 where the end is a place too."""
    at = len(items) - 1 + spare if position is None else contents(position, "a position").item()
    if not -len(items) <= at < len(items) + spare:
        raise Error(f"position {at} is out of range for a sequence of {len(items)}")
    return int(at + len(items) if at < 0 else at)


@converts("SequenceInsert")
def _insert(items: Items, x: Value, position: Value | None = None) -> Items:
    at = _place(items, position, 1)
    return Items((*items[:at], x, *items[at:]))


@converts("SequenceErase")
def _erase(items: Items, position: Value | None = None) -> Items:
    at = _place(items, position)
    return Items((*items[:at], *items[at + 1 :]))


@converts("SplitToSequence")
def _split(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    if split is not None and split.ndim:
        cuts = [0, *accumulate(numbers(split))]
        cuts[-1] = guarded(
            cuts[-1], cuts[-1] == length_of(x, axis), "sizes that add up to the length"
        )
    else:
        (length,) = fixed_lengths(x, [axis])
        cuts = [*range(0, length, 1 if split is None else contents(split, "a size").item()), length]
    parts = [along(x, axis, slice(*ends)) for ends in pairwise(cuts)]
    return Items(parts if keepdims or split is not None else [ops.squeeze(y, axis) for y in parts])


@converts("OptionalGetElement")
def _element(optional: Any) -> Any:
    if optional is NOTHING:
        raise Error("the optional has no element")
    return optional


CONVERTERS.update(
    SequenceEmpty=lambda *, dtype=1: Items(),
    SequenceConstruct=lambda *xs: Items(xs),
    SequenceAt=lambda items, position: items[_place(items, position)],
    SequenceLength=lambda items: np.array(len(items), "int64"),
    ConcatFromSequence=lambda items, *, axis, new_axis=0: (
        ops.stack if new_axis else ops.concatenate
    )(list(items), axis),
    Optional=lambda x=None, *, type=None: NOTHING if x is None else x,
    OptionalHasElement=lambda x=None: np.array(x is not None and x is not NOTHING),
)
