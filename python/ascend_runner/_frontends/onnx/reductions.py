"""Converters of reductions, the softmaxes and running sums."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import ops
from ..._arrays import BOOL, is_float
from ..._graph.value import Value
from ...ops._late import apply_late, static_length, unknown
from ...ops._operands import apply
from ...ops.shapes import length_of
from ..values import (
    along,
    as_type,
    axes_of,
    contents,
    flattened,
    lengths,
    number,
    positions_along,
    widened,
)
from .arithmetic import as_float
from .converters import CONVERTERS


def _extreme(function: str) -> Callable[..., Value]:
    """ONNX defines the largest and smallest of nothing, and NumPy does not."""

    def extreme(x: Value, axes: Any, keepdims: bool) -> Value:
        if x.dtype == BOOL:
            return (ops.any if function == "max" else ops.all)(x, axes, keepdims=keepdims)
        return _reduced("Reduce", x, axes, keepdims, function=function, allows_empty=True)

    return extreme


def _reduced(op: str, x: Value, axes: Any, keepdims: bool, **params: Any) -> Value:
    is_late = isinstance(axes, Value) and not keepdims
    dims = unknown(x, -static_length(axes) if is_late else 0)
    return apply_late(op, x, dims, axis=axes, keepdims=keepdims, **params)[0]


def _log_sum_exp(x: Value, axes: Any, keepdims: bool) -> Value:
    return _reduced("LogSumExp", x if is_float(x.dtype) else as_float(x), axes, keepdims)


def _sum_of(before: Callable[[Value], Value], after: Callable[[Value], Value]) -> Any:
    return lambda x, axes, keepdims: after(ops.sum(before(widened(x)), axes, keepdims=keepdims))


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    def convert(
        x: Value,
        given: Value | None = None,
        *,
        axes: list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = axes_of(axes if given is None else given)
        if chosen.shape == (0,) if isinstance(chosen, Value) else not chosen:
            chosen = [] if noop_with_empty_axes else None
        return as_type(function(x, chosen, keepdims=bool(keepdims)), x.dtype)

    return convert


CONVERTERS.update(
    ReduceSum=_reduction(ops.sum),
    ReduceProd=_reduction(ops.prod),
    ReduceMean=_reduction(ops.mean),
    ReduceMax=_reduction(_extreme("max")),
    ReduceMin=_reduction(_extreme("min")),
    ReduceL1=_reduction(_sum_of(ops.absolute, lambda total: total)),
    ReduceL2=_reduction(_sum_of(lambda x: ops.square(as_float(x)), ops.sqrt)),
    ReduceSumSquare=_reduction(_sum_of(lambda x: x * x, lambda total: total)),
    ReduceLogSum=_reduction(_sum_of(lambda x: x, ops.log)),
    ReduceLogSumExp=_reduction(_log_sum_exp),
    GlobalAveragePool=lambda x: ops.mean(x, range(2, x.ndim), keepdims=True),
    GlobalMaxPool=lambda x: ops.max(x, range(2, x.ndim), keepdims=True),
)


def _position(function: Callable[..., Value]) -> Callable[..., Value]:
    def convert(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        if not select_last_index:
            return function(x, axis, keepdims=bool(keepdims))
        from_end = function(along(x, axis, slice(None, None, -1)), axis, keepdims=bool(keepdims))
        return length_of(x, axis) - 1 - from_end

    return convert


def _over_axis(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def convert(x: Value, *, axis: int | None = None, opset: int) -> Value:
        axis = axis if axis is not None else -1 if opset >= 13 else 1
        if opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, axis)
        # Older opsets take all the axes from `axis` on as one.
        return ops.reshape(function(flattened(x, axis), 1), lengths(x))

    return convert


def _hardmax(x: Value, axis: int) -> Value:
    at = positions_along(x, axis, length_of(x, axis))
    return (at == ops.argmax(x, axis, keepdims=True)).astype(x.dtype)


CONVERTERS.update(
    ArgMax=_position(ops.argmax),
    ArgMin=_position(ops.argmin),
    Softmax=_over_axis(ops.softmax),
    LogSoftmax=_over_axis(lambda x, axis: apply("LogSoftmax", x, axis=axis)),
    Hardmax=_over_axis(_hardmax),
)


def _running(function: Callable[[Value, Any], Value], start: int) -> Callable[..., Value]:
    def convert(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        if not exclusive and not reverse and not start:
            return as_type(function(x, number(axis)), x.dtype)
        at, backwards = contents(axis, "an axis").item(), slice(None, None, -1)
        total = as_type(function(along(x, at, backwards) if reverse else x, at), x.dtype)
        if exclusive:
            # Shifted, because taking each element out again would lose small sums and infinities.
            first = ops.where(False, along(x, at, slice(1)), np.array(start, x.dtype))
            total = along(ops.concatenate([first, total], at), at, slice(-1))
        return along(total, at, backwards) if reverse else total

    return convert


CONVERTERS.update(
    CumSum=_running(ops.cumsum, 0),
    CumProd=_running(lambda x, axis: apply("CumProd", x, axis=axis), 1),
)
