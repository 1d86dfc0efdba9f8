"""Softmax, reductions and running sums. A lane that is longer than a tile goes in pieces."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array, is_float
from .engine import FLOAT64
from .expected import NotCovered, Part, Reading, size, wide
from .recorded import Mapping, Recorded
from .tiles import Box, extent, within

_COMBINED: dict[str, Any] = {
    **{"sum": np.add, "mean": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum},
    **{"any": np.logical_or, "all": np.logical_and},
}


def _pieces(op: Recorded, lanes: Box) -> list[Box]:
    return [within(lanes, piece) for piece in op.boxes(extent(lanes))]


def softmax(op: Recorded) -> Reading:
    (given,) = op.sources("x")
    axes = sorted(range(given.ndim)[axis] for axis in op.param("axes", list))
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        raise NotCovered(f"its axes {axes} are not consecutive")
    groups = (
        given.shape[: axes[0]],
        given.shape[axes[0] : axes[-1] + 1],
        given.shape[axes[-1] + 1 :],
    )
    x = given.reshape([math.prod(group) for group in groups])

    def parts(lanes: Box) -> Iterator[Part]:
        if not op.run.is_reference:
            yield Part(lanes, op.run(ops.softmax, x[lanes], axis=1))
            return
        pieces = _pieces(op, lanes)
        read = functools.lru_cache(1)(lambda at: wide(x[pieces[at]]))
        peaks = (read(at).max(1, keepdims=True, initial=-np.inf) for at in range(len(pieces)))
        largest = functools.reduce(np.maximum, peaks)

        @functools.lru_cache(1)
        def terms(at: int) -> tuple[Array, Array]:
            """The distance from the largest may be rounded before its exponential is taken."""
            op.run.check_stop()
            exponentials = np.exp(exponents := read(at) - largest)
            return exponentials, exponentials * np.fmax(exponents, -1e300) * (-op.eps / 2)

        total, moved = np.sum(
            [[y.sum(1, keepdims=True) for y in terms(at)] for at in range(len(pieces))], 0
        )
        shared = moved / total + op.summing(x.shape[1], 1, 1)

        def part(at: int) -> Part:
            result = terms(at)[0] / total
            return Part(pieces[at], result, 2, lambda: terms(at)[1] / total + result * shared)

        yield from map(part, range(len(pieces)))

    return Reading(
        [given.shape], (y for box in op.boxes(x.shape, [1]) for y in parts(box)), [x.shape]
    )


def reducing(name: str) -> Mapping:
    def mapping(op: Recorded) -> Reading:
        (x,) = op.sources("x")
        axes = tuple(range(x.ndim)[axis] for axis in op.param("axis", list))
        grid = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
        count = math.prod(x.shape[axis] for axis in axes)
        is_rounded = name in ("sum", "mean", "prod") and is_float(x.dtype)

        def reduced(piece: Array) -> Any:
            dtype = FLOAT64 if is_rounded else None
            result = op.run(getattr(ops, name), piece, wide=dtype, axis=axes, keepdims=True)
            share = math.prod(piece.shape[axis] for axis in axes) / max(count, 1)
            return result * share if name == "mean" and share != 1 else result

        def part(lanes: Box) -> Part:
            pieces = _pieces(op, lanes)
            read = functools.lru_cache(1)(lambda at: np.asarray(x[pieces[at]]))
            result = functools.reduce(
                _COMBINED[name], (reduced(read(at)) for at in range(len(pieces)))
            )
            box = tuple(slice(0, 1) if axis in axes else span for axis, span in enumerate(lanes))

            def slack() -> Any:
                if name == "prod":
                    return count * op.fine * abs(result)
                terms = sum(reduced(size(read(at))) for at in range(len(pieces)))
                return op.summing(count, terms, abs(result))

            return (
                Part(box, np.asarray(result), 1, slack)
                if is_rounded
                else Part(box, np.asarray(result))
            )

        shape = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
        return Reading([shape], map(part, op.boxes(x.shape, set(axes))), [grid])

    return mapping


def reduce(op: Recorded) -> Any:
    if (name := {1: "max", 2: "min", 3: "sum"}.get(kind := op.param("reduceType", int))) is None:
        raise NotCovered(f"{op.type} with reduceType={kind} is not covered")
    return reducing(name)(op)


def cumsum(op: Recorded) -> Reading:
    op.require(exclusive=False, reverse=False)
    (x,), (axis,) = op.sources("x"), op.param("axes", list)
    axis = range(x.ndim)[axis]
    last = (*[slice(None)] * axis, slice(-1, None))

    def parts(lanes: Box) -> Iterator[Part]:
        # The sums of the values and of their sizes, and the largest sum, over the earlier pieces.
        carried: Any = 0
        sizes = peak = np.zeros(1)
        for box in _pieces(op, lanes):
            result = op.run(ops.cumsum, tile := x[box], axis=axis) + carried
            carried = result[last]
            if not is_float(x.dtype) or not op.run.is_reference:
                yield Part(box, result)
                continue
            terms = np.cumsum(size(tile), axis) + sizes
            peaks = np.maximum(np.maximum.accumulate(abs(result), axis), peak)
            sizes, peak = terms[last], peaks[last]
            slack = functools.partial(op.summing, x.shape[axis], terms, peaks)
            # One long chain of additions is a natural way to write this operator.
            chained = functools.partial(np.multiply, terms, x.shape[axis] * op.fine / 2)
            yield Part(box, result, 1, slack, widest_slack=chained)

    return Reading([x.shape], (part for box in op.boxes(x.shape, [axis]) for part in parts(box)))
