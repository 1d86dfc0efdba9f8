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
from ..values import along, as_type, axes_of, flattened, lengths, number, positions_along, widened
from .arithmetic import as_float
from .converters import CONVERTERS, converts


def _extreme(function: Callable[..., Value], sign: int) -> Callable[..., Value]:
    """ONNX defines the largest and smallest of nothing, and NumPy does not."""

    def extreme(x: Value, axes: Any, keepdims: bool) -> Value:
        if x.dtype == BOOL:
            return (ops.any if sign > 0 else ops.all)(x, axes, keepdims=keepdims)
        if 0 not in x.shape:
            return function(x, axes, keepdims=keepdims)
        limits = (np.inf, -np.inf) if is_float(x.dtype) else _limits(x)
        return as_type(ops.sum(x, axes, keepdims=keepdims), x.dtype) + limits[sign > 0]

    return extreme


def _limits(x: Value) -> tuple[int, int]:
    return np.iinfo(x.dtype).max, np.iinfo(x.dtype).min


def _log_sum_exp(x: Value, axes: Any, keepdims: bool) -> Value:
    x = x if is_float(x.dtype) else as_float(x)
    is_late = isinstance(axes, Value) and not keepdims
    dims = unknown(x, -static_length(axes) if is_late else 0)
    return apply_late("LogSumExp", x, dims, axis=axes, keepdims=keepdims)[0]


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
    ReduceMax=_reduction(_extreme(ops.max, 1)),
    ReduceMin=_reduction(_extreme(ops.min, -1)),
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


def _accumulated(x: Value, axis: int, exclusive: int, reverse: int) -> Value:
    backwards = slice(None, None, -1)
    total = as_type(ops.cumsum(along(x, axis, backwards) if reverse else x, axis), x.dtype)
    if exclusive:
        # Shifted, because subtracting each element again would lose small sums and infinities.
        zeros = ops.where(False, along(x, axis, slice(1)), np.zeros((), x.dtype))
        total = along(ops.concatenate([zeros, total], axis), axis, slice(-1))
    return along(total, axis, backwards) if reverse else total


@converts("CumSum")
def _cumsum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    chosen = number(axis)
    if not isinstance(chosen, Value):
        return _accumulated(x, chosen, exclusive, reverse)
    if not exclusive and not reverse:
        return as_type(ops.cumsum(x, chosen), x.dtype)
    return ops.stack([_accumulated(x, at, exclusive, reverse) for at in range(x.ndim)])[chosen]
