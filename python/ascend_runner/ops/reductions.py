"""Reductions, with NumPy's result types."""

import numpy as np

from .._arrays import BOOL, DType, is_float
from ..value import Value
from ._operands import Axes, apply, cast, operator, value_of


def _reduce(function: str, x: Value, dtype: DType, axis: Axes | None, keepdims: bool) -> Value:
    x = cast(x.graph, x, dtype)
    return apply("Reduce", x, function=function, axis=axis, keepdims=keepdims)


def _accumulator(x: Value) -> DType:
    dtype = value_of(x).dtype
    return dtype if is_float(dtype) else np.dtype("uint64" if dtype.kind == "u" else "int64")


@operator
def sum(x: Value, axis: Axes | None = None, *, keepdims: bool = False) -> Value:
    return _reduce("sum", x, _accumulator(x), axis, keepdims)


@operator
def prod(x: Value, axis: Axes | None = None, *, keepdims: bool = False) -> Value:
    return _reduce("prod", x, _accumulator(x), axis, keepdims)


@operator
def mean(x: Value, axis: Axes | None = None, *, keepdims: bool = False) -> Value:
    dtype = x.dtype if is_float(value_of(x).dtype) else np.dtype("float64")
    return _reduce("mean", x, dtype, axis, keepdims)


@operator
def max(x: Value, axis: Axes | None = None, *, keepdims: bool = False) -> Value:
    return apply("Reduce", x, function="max", axis=axis, keepdims=keepdims)


@operator
def min(x: Value, axis: Axes | None = None, *, keepdims: bool = False) -> Value:
    return apply("Reduce", x, function="min", axis=axis, keepdims=keepdims)


@operator
def any(x: Value, axis: Axes | None = None, *, keepdims: bool = False) -> Value:
    return _reduce("any", value_of(x), BOOL, axis, keepdims)


@operator
def all(x: Value, axis: Axes | None = None, *, keepdims: bool = False) -> Value:
    return _reduce("all", value_of(x), BOOL, axis, keepdims)


@operator
def argmax(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    return apply("ArgReduce", x, function="argmax", axis=axis, keepdims=keepdims)


@operator
def argmin(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    return apply("ArgReduce", x, function="argmin", axis=axis, keepdims=keepdims)
