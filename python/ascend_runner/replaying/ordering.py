"""Operators that count, rank or index along one axis."""

from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array, is_float
from ..ops.selection import positions
from ..value import Value
from .movement import contested, moved
from .recorded import Expected, Mapping, Outputs, Recorded, size


def _counted(like: Value, count: int) -> Value:
    return positions(like.graph, count)


def arange(op: Recorded) -> Outputs:
    op.ports()
    return moved(op, _counted, np.zeros(0), count=op.output().shape[0])


def _allow_ties(places: Expected, x: Array, axis: int) -> None:
    """Of equal elements, a device may name any, but each only once."""

    def also(actual: Array) -> Any:
        valid = actual.clip(0, x.shape[axis] - 1)
        theirs, ours = (np.take_along_axis(x, at, axis) for at in (valid, places.value))
        is_distinct = np.diff(np.sort(actual, axis), axis=axis).all(axis, keepdims=True)
        return (
            ((theirs == ours) | (theirs != theirs) & (ours != ours))
            & (actual == valid)
            & is_distinct
        )

    places.also = also


def position(name: str) -> Mapping:
    def mapping(op: Recorded) -> Outputs:
        (x,), axis = op.arrays("x"), op.param("axis", object)
        x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
        (places,) = moved(op, getattr(ops, name), x, axis=axis, keepdims=True)
        _allow_ties(places, x, axis)
        return [places]

    return mapping


def top_k(op: Recorded) -> Outputs:
    (x,), axis, k = op.arrays("x"), op.param("axis", int), op.param("k", object)
    k = x.shape[axis] if k is None else k
    values, places = moved(op, ops.top_k, x, k=k, axis=axis, largest=op.param("largest", bool))
    _allow_ties(places, x, axis)
    return [values, places]


def take_along(op: Recorded) -> Outputs:
    return moved(op, ops.take_along_axis, *op.arrays("x", "indices"), axis=op.param("axis", int))


def scatter(op: Recorded) -> Outputs:
    x, indices, updates = op.arrays("x", "indices", "updates")
    axis, reduction = op.param("axis", int), op.param("reduction", object)
    if reduction not in ("add", "mul") or not is_float(x.dtype):
        (last,) = moved(op, ops.scatter, x, indices, updates, axis=axis, reduction=reduction)
        backwards = x, np.flip(indices, axis), np.flip(updates, axis)
        last.also = contested(op, last, ops.scatter, *backwards, axis=axis, reduction=reduction)
        return [last]

    def scattered(x: Array, updates: Array, reduction: str) -> Any:
        return op.run(ops.scatter, x, indices, updates, axis=axis, reduction=reduction)

    def slack() -> Any:
        # Each update is rounded on its own.
        counts = scattered(np.zeros(x.shape), np.ones(updates.shape), "add")
        return op.eps / 2 * counts * scattered(size(x), size(updates), reduction)

    return [Expected(scattered(x, updates, reduction), 1, slack)]
