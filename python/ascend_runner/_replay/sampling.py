"""A bound for operators whose error has no short formula."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._arrays import Array, is_float
from .expected import Part, Reading, wide
from .recorded import Recorded

_SAMPLES = 4
_DEVIATIONS = 3


def each_float(arrays: Sequence[Array], change: Callable[[Array], Array]) -> list[Array]:
    return [change(x) if is_float(x.dtype) else x for x in arrays]


def numbered(parts: Sequence[Part]) -> Reading:
    placed = [replace(part, output=at) for at, part in enumerate(parts)]
    return Reading([part.value.shape for part in parts], placed)


def apart(a: Array, b: Array) -> Any:
    return np.nan_to_num(abs(a - b), nan=0, posinf=np.inf)


def sampled(
    op: Recorded, function: Callable[[list[Array]], list[Array]], arrays: list[Array]
) -> Reading:
    """What rounding all operands at random does, which covers a kernel's own roundings."""
    results, rng = function(arrays), np.random.default_rng(0)
    count = max(x.size for x in arrays)
    step = op.eps / 2 + 4 * op.fine

    @functools.cache
    def variances() -> list[Array]:
        def moved(x: Array) -> Array:
            return np.asarray(x * (1 + step * rng.choice([-1.0, 1.0], x.shape)))

        totals = [np.zeros(y.shape) for y in results]
        for _ in range(_SAMPLES):
            for total, y, other in zip(
                totals, results, function(each_float(arrays, moved)), strict=True
            ):
                total += np.square(apart(wide(other), y)) / _SAMPLES
        return totals

    def part(at: int, y: Array) -> Part:
        def slack() -> Any:
            # Few samples may all miss an element, so it gets at least its row's share.
            rows = [
                np.atleast_1d(x)
                for x in (variances()[at], np.square(np.nan_to_num(y, posinf=0, neginf=0)))
            ]
            spread, typical = (
                np.sqrt(np.maximum(x, x.mean(-1, keepdims=True))).reshape(y.shape) for x in rows
            )
            return _DEVIATIONS * spread + op.summing(count, typical, 0)

        return Part.whole(y, 2, slack) if is_float(y.dtype) and y.size else Part.whole(y)

    return numbered([part(at, y) for at, y in enumerate(results)])
