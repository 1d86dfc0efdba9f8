"""Where in a tensor the wrong elements are. It is seen as a matrix, with its last axis across."""

import itertools
import math
from typing import Any

import numpy as np

from .._arrays import Array
from .expected import wide
from .tiles import Box, Shape

_GRID = (32, 64)
_LISTED_RUNS = 4
_DENSE = 0.5
_FEW = 4
_EXPLAINED = 0.2
"""A scale, say, describes an error if it leaves less than this share of it."""
_SHIFTS = [sign * count for count in (1, 2, 3, 4, 8, 16, 32) for sign in (1, -1)]


def _named(noun: str, chosen: Array) -> str:
    runs: list[str] = []
    end = 0
    while len(runs) <= _LISTED_RUNS and chosen[end:].any():
        start = end + int(chosen[end:].argmax())
        end = start + (int(chosen[start:].argmin()) or len(chosen) - start)
        runs.append(f"{start}" if end == start + 1 else f"{start}-{end - 1}")
    listed = ", ".join(runs[:_LISTED_RUNS]) + " and more" * (len(runs) > _LISTED_RUNS)
    return f"{noun}{'s' * int(np.count_nonzero(chosen) > 1)} {listed}"


def _tail(size: int, first: int, count: int) -> int:
    """How many are in the stretch at the end that holds them all, if that is short and dense."""
    length = size - first
    return length if length <= size / 2 and count > 0.75 * length else 0


class Pattern:
    def __init__(self, shape: Shape) -> None:
        self._shape, self._first = shape, math.prod(shape)
        self._size = math.prod(shape[:-1]), math.prod(shape[-1:])
        self._rows, self._columns = (np.zeros(length, bool) for length in self._size)
        self._cells = np.zeros(np.minimum(self._size, _GRID))
        self._sample: tuple[list[Array], Array] | None = None
        self.count = 0

    def add(
        self, box: Box, grid: Shape, usage: Array, is_wrong: Array, values: tuple[Array, Array]
    ) -> Array:
        """Takes a box of the tensor seen in the shape `grid`: its errors, and its expected and
        actual values. Returns the elements' row-major places.
        """
        places, stride = np.zeros(1, np.int64), math.prod(grid)
        for span, length in zip(box, grid, strict=True):
            stride //= length
            places = np.add.outer(places, np.arange(span.start, span.stop) * stride).reshape(-1)
        usage, is_wrong = usage.reshape(-1), is_wrong.reshape(-1)
        if self._sample is None:
            self._sample = [wide(x).reshape(-1) for x in values], is_wrong
        rows, columns = np.divmod(places, self._size[1])
        self._rows[rows[is_wrong]] = self._columns[columns[is_wrong]] = True
        self._first = min(self._first, int(places[is_wrong].min()))
        self.count += int(is_wrong.sum())
        down, across = len(self._cells), len(self._cells.T)
        height, width = self._size
        cells = rows * down // height * across + columns * across // width
        np.maximum.at(self._cells.reshape(-1), cells, usage)
        return places

    def _how(self) -> str | None:
        """What was done to the values, as the first wrong tile shows it."""
        assert self._sample is not None
        (all_expected, all_actual), is_wrong = self._sample
        expected, actual = all_expected[is_wrong], all_actual[is_wrong]
        if not np.isfinite(actual).any():
            return "NaN" if np.isnan(actual).all() else "infinity"
        if not actual.any():
            return "zeros"
        if len(actual) < _FEW:
            return None
        limit, width = _EXPLAINED * np.linalg.norm(actual - expected), self._size[1]

        def fits(model: Array) -> bool:
            return bool(np.linalg.norm(actual - model) < limit)

        if fits((factor := expected @ actual / (expected @ expected)) * expected):
            return f"a scale of {factor:.{max(3, 2 - int(np.log10(abs(factor - 1))))}g}"
        if fits(expected + (offset := np.mean(actual - expected))):
            return f"an offset of {offset:.3g}"
        if len(all_expected) == width * width and fits(
            all_expected.reshape(width, -1).T.ravel()[is_wrong]
        ):
            return "a transpose"
        for count, (noun, step) in itertools.product(_SHIFTS, [("element", 1), ("row", width)]):
            # What is shifted in at the edge may be anything.
            places = np.flatnonzero(is_wrong) - count * step
            inside = (places >= 0) & (places < len(all_expected))
            if noun == "element":
                inside &= places // width == np.flatnonzero(is_wrong) // width
            apart = np.linalg.norm(actual[inside] - all_expected[places[inside]])
            if 2 * inside.sum() >= len(actual) and apart < limit:
                return f"a shift by {count} {noun}{'s' * (abs(count) > 1)}"
        return None

    def describe(self) -> str:
        with np.errstate(all="ignore"):
            how = self._how()
        if how == "a transpose" or how is None:
            return how or self.where()
        return f"{how}, {self.where()}"

    def where(self) -> str:
        if self.count == 1:
            return f"one element, {list(map(int, np.unravel_index(self._first, self._shape)))}"
        rows, columns = (int(np.count_nonzero(x)) for x in (self._rows, self._columns))
        is_dense = self.count > _DENSE * rows * columns
        in_rows, in_columns = rows < 0.9 * self._size[0], columns < 0.9 * self._size[1]
        if not in_rows and not in_columns:
            return "everywhere" if is_dense else "scattered everywhere"
        parts = [_named("row", self._rows)] * in_rows + [
            _named("column", self._columns)
        ] * in_columns
        if is_dense and not in_rows and _tail(self._size[1], int(self._columns.argmax()), columns):
            return f"the last block of each row, {parts[0]}"
        if length := _tail(math.prod(self._size), self._first, self.count):
            return f"the last block, of {length:,} elements, in {' and '.join(parts)}"
        return f"{'' if is_dense else 'scattered over '}{' and '.join(parts)}"

    def heat_map(self) -> dict[str, Any]:
        """Each cell's worst error in the wrong tiles, as a multiple of what is allowed."""
        values = np.minimum(self._cells, 1e38).ravel().astype("float32")
        return {"size": self._size, "grid": self._cells.shape, "cells": values}
