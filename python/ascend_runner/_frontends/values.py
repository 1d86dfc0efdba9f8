"""What front ends share as they build a graph."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array, DType
from .._graph.graph import Graph
from .._graph.value import Value
from .._native import UnsupportedError
from ..ops._late import Length
from ..ops._operands import cast
from ..ops.selection import positions
from ..ops.shapes import axis_index, length_of


class Constant(Value):
    """A value whose contents are known. It enters the graph only if an operator reads it."""

    def __init__(self, graph: Graph, array: Array, name: str | None = None) -> None:
        self.graph, self.array, self.name, self._node = graph, np.asarray(array), name, None

    @cached_property
    def _index(self) -> int:  # type: ignore[override]
        return self.graph._core.add_constant(self.name, self.array)

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


class NotKnown(UnsupportedError):
    """A conversion needs the contents of `values`, or with none the lengths of its inputs."""

    def __init__(self, what: str, *values: Value, most: int = 16) -> None:
        """An input of more than `most` elements is not worth a graph for each of its values."""
        super().__init__(what)
        self.values, self.most = values, most


def contents(x: Value, what: str) -> Array:
    if not isinstance(x, Constant):
        raise NotKnown(f"{what} that the model computes from its data", x)
    return x.array


def fixed_lengths(x: Value, axes: Iterable[int] | None = None) -> list[int]:
    dims = [x.shape[axis] for axis in (range(x.ndim) if axes is None else axes)]
    if not all(isinstance(dim, int) for dim in dims):
        raise NotKnown("an axis whose length the model computes from its data")
    return [dim for dim in dims if isinstance(dim, int)]


def numbers(x: Value) -> list[Any]:
    """The elements of a short list: Python numbers if they are known, and otherwise values."""
    if isinstance(x, Constant):
        return list(x.array.reshape(-1).tolist())
    (count,) = fixed_lengths(x) or (1,)
    return [x[at] for at in range(count)] if x.ndim else [x]


def number(x: Value) -> Any:
    return x.array.item() if isinstance(x, Constant) else x.reshape(())


def axes_of(axes: Value | list[int] | None) -> Any:
    """Axes, whether the opset has them as an input or as an attribute."""
    if isinstance(axes, Value):
        fixed_lengths(axes)
    return numbers(axes) if isinstance(axes, Constant) else axes


def lengths(x: Value, axes: Iterable[int] | None = None) -> list[Length]:
    return [length_of(x, axis) for axis in (range(x.ndim) if axes is None else axes)]


def product(factors: list[Any]) -> Any:
    return math.prod(factors[1:], start=factors[0]) if factors else 1


def larger(a: Length, b: Length) -> Length:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else ops.maximum(a, b)


def as_type(x: Value, dtype: DType) -> Value:
    return cast(x.graph, x, dtype)


def widened(x: Value) -> Value:
    """Half types as float32, so that a decomposed operator rounds once."""
    return x.astype("float32") if x.dtype.name in ("float16", "bfloat16") else x


def along(x: Value, axis: int, taken: slice) -> Value:
    return x[(*[slice(None)] * axis_index(axis, x.ndim), taken)]


def channelwise(x: Value, numbers: Value, axis: int = 1) -> Value:
    """One number, or one for each position along `axis`, shaped to broadcast to `x`."""
    if numbers.shape in ((), (1,)):
        return numbers.reshape(()) if numbers.ndim else numbers
    return ops.expand_dims(numbers, list(range(1, x.ndim - axis_index(axis, x.ndim))))


def positions_along(x: Value, axis: int, count: Length) -> Value:
    """`0, 1, ..., count - 1`, shaped to broadcast along that axis of `x`."""
    later_axes = list(range(1, x.ndim - axis_index(axis, x.ndim)))
    return ops.expand_dims(positions(x.graph, count), later_axes)


def flattened(x: Value, axis: int) -> Value:
    """Two axes: those before `axis`, and the rest."""
    axis = x.ndim if axis == x.ndim else axis_index(axis, x.ndim)
    parts = range(axis), range(axis, x.ndim)
    return ops.reshape(x, [product(lengths(x, part)) for part in parts])
