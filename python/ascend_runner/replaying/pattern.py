"""Where in a tensor the wrong elements are. It is seen as a matrix, with its last axis across."""

from typing import Any

import numpy as np

from .._arrays import Array

_GRID = (32, 64)
_LISTED_RUNS = 4
_DENSE = 0.5


def _as_matrix(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def _named(noun: str, chosen: Array) -> str:
    places = np.flatnonzero(chosen)
    breaks = np.flatnonzero(np.diff(places) > 1)
    runs = list(zip(places[np.r_[0, breaks + 1]], places[np.r_[breaks, -1]], strict=True))
    listed = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in runs[:_LISTED_RUNS])
    return f"{noun}{'s' * (len(places) > 1)} {listed}{' and more' * (len(runs) > _LISTED_RUNS)}"


def _tail(chosen: Array) -> int:
    """How many are in the stretch at the end that holds them all, if that is short and dense."""
    length = chosen.size - int(chosen.argmax())
    return length if length <= chosen.size / 2 and chosen.sum() > 0.75 * length else 0


def where(is_wrong: Array) -> str:
    matrix, count = _as_matrix(is_wrong), int(is_wrong.sum())
    if count == 1:
        return f"one element, {np.argwhere(is_wrong)[0].tolist()}"
    rows, columns = np.asarray(matrix.any(1)), np.asarray(matrix.any(0))
    is_dense = count > _DENSE * rows.sum() * columns.sum()
    in_rows, in_columns = (chosen.mean() < 0.9 for chosen in (rows, columns))
    if not in_rows and not in_columns:
        return "everywhere" if is_dense else "scattered everywhere"
    parts = [_named("row", rows)] * bool(in_rows) + [_named("column", columns)] * bool(in_columns)
    if is_dense and not in_rows and _tail(columns):
        return f"the last block of each row, {parts[0]}"
    if length := _tail(matrix.ravel()):
        return f"the last block, of {length:,} elements, in {' and '.join(parts)}"
    return f"{'' if is_dense else 'scattered over '}{' and '.join(parts)}"


def heat_map(usage: Array) -> dict[str, Any]:
    """Each cell's worst error, as a multiple of what is allowed."""
    cells = matrix = _as_matrix(usage)
    for axis, most in enumerate(_GRID):
        count = min(most, matrix.shape[axis])
        cells = np.maximum.reduceat(cells, np.arange(count) * matrix.shape[axis] // count, axis)
    values = np.minimum(cells, 1e38).ravel().astype("float32")
    return {"size": matrix.shape, "grid": cells.shape, "cells": values}
