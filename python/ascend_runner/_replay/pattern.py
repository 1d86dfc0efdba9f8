"""Where in a tensor the wrong elements are. It is seen as a matrix, with its last axis across."""

import math
from typing import Any

import numpy as np

from .._arrays import Array
from .tiles import Shape

_GRID = (32, 64)
_LISTED_RUNS = 4
_DENSE = 0.5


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
        self.count = 0

    def add(self, places: Array, usage: Array, is_wrong: Array) -> None:
        """Takes the elements at these row-major places, with their errors."""
        rows, columns = np.divmod(places, self._size[1])
        self._rows[rows[is_wrong]] = self._columns[columns[is_wrong]] = True
        self._first = min(self._first, int(places[is_wrong].min()))
        self.count += int(is_wrong.sum())
        down, across = len(self._cells), len(self._cells.T)
        height, width = self._size
        cells = rows * down // height * across + columns * across // width
        np.maximum.at(self._cells.reshape(-1), cells, usage)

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
