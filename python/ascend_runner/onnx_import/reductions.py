"""Converters of reductions, the softmaxes and running sums."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from .._arrays import BOOL, is_float
from ..ops.shapes import length_of
from ..value import Value
from .arithmetic import as_float, log1p
from .converters import (
    CONVERTERS,
    along,
    as_type,
    axes_of,
    converts,
    flattened,
    lengths,
    number,
    positions_along,
    widened,
)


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


_largest = _extreme(ops.max, 1)


def _log_of_total(shifted: Value, axes: Any) -> Value:
    """`log(sum(exp(shifted)))`. The peak's term of 1 stays apart, or it absorbs tiny ones."""
    is_peak = shifted == 0
    others = ops.sum(ops.where(is_peak, 0, ops.exp(shifted)), axes, keepdims=True)
    peaks = ops.sum(is_peak.astype(shifted.dtype), axes, keepdims=True)
    return log1p(others + (peaks - 1))


def _log_sum_exp(x: Value, axes: Any, keepdims: bool) -> Value:
    x = as_float(x)
    peak = _largest(x, axes, keepdims=True)
    peak = ops.where(ops.isfinite(peak), peak, 0)
    result = _log_of_total(x - peak, axes) + peak
    return (
        result if keepdims else ops.squeeze(result, list(range(x.ndim)) if axes is None else axes)
    )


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
    ReduceMax=_reduction(_largest),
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


def _softmax(x: Value, axis: int) -> Value:
    if x.dtype != np.float16:
        return ops.softmax(x, axis)
    # Step by step, as ONNX defines it: its float16 results depend on those roundings.
    terms = ops.exp(x - _largest(x, axis, keepdims=True))
    total = ops.sum(widened(terms), axis, keepdims=True)
    rounded = widened(total.astype(x.dtype))
    return (terms / ops.where(rounded == np.inf, total, rounded)).astype(x.dtype)


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = (wide := widened(x)) - _largest(wide, axis, keepdims=True)
    return as_type(shifted - _log_of_total(shifted, axis), x.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    at = positions_along(x, axis, length_of(x, axis))
    return (at == ops.argmax(x, axis, keepdims=True)).astype(x.dtype)


CONVERTERS.update(
    ArgMax=_position(ops.argmax),
    ArgMin=_position(ops.argmin),
    Softmax=_over_axis(_softmax),
    LogSoftmax=_over_axis(_log_softmax),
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
