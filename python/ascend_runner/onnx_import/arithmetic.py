"""Converters of element-wise operators, products, reductions and norms."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from .. import ops
from .._arrays import BOOL, is_float
from .._native import UnsupportedError
from ..ops.selection import positions
from ..ops.shapes import length_of
from ..value import Value
from .converters import (
    CONVERTERS,
    Constant,
    along,
    as_type,
    axes_of,
    converts,
    dtype_of,
    flattened,
    lengths,
    number,
    widened,
)


def _in_float32(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: as_type(function(widened(x)), x.dtype)


def _variadic(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *xs: reduce(function, xs)


def _scalar(x: Value | None) -> Value | None:
    return x.reshape(()) if x is not None and x.ndim else x


def _as_float(x: Value) -> Value:
    return widened(x) if is_float(x.dtype) else x.astype("float64")


def _log1p(x: Value) -> Value:
    # The quotient undoes the rounding of the sum.
    total = 1 + x
    corrected = ops.log(total) * (x / (total - 1))
    return ops.where((total == 1) | (total == np.inf), x, corrected)


def _expm1(x: Value) -> Value:
    half = ops.tanh(x / 2)
    return ops.where(abs(x) < 1, 2 * half / (1 - half), ops.exp(x) - 1)


_SAME: dict[str, Callable[..., Value]] = {
    "Abs": ops.absolute, "Neg": ops.negative, "Sign": ops.sign, "Floor": ops.floor,
    "Ceil": ops.ceil, "Round": ops.rint, "Sqrt": ops.sqrt, "Exp": ops.exp, "Log": ops.log,
    "Sin": ops.sin, "Cos": ops.cos, "Tanh": ops.tanh, "Erf": ops.erf, "Relu": ops.relu,
    "Sigmoid": ops.sigmoid, "Reciprocal": ops.reciprocal, "IsNaN": ops.isnan,
    "Not": ops.logical_not, "And": ops.logical_and, "Or": ops.logical_or, "Xor": ops.logical_xor,
    "Add": ops.add, "Sub": ops.subtract, "Mul": ops.multiply, "MatMul": ops.matmul,
    "Equal": ops.equal, "Less": ops.less, "LessOrEqual": ops.less_equal, "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal, "Where": ops.where,
}  # fmt: skip
CONVERTERS.update(
    _SAME,
    Sum=lambda *xs: as_type(reduce(ops.add, map(widened, xs)), xs[0].dtype),
    Max=_variadic(ops.maximum),
    Min=_variadic(ops.minimum),
    Mean=lambda *xs: as_type(reduce(ops.add, map(widened, xs)) / len(xs), xs[0].dtype),
    Tan=_in_float32(lambda x: ops.sin(x) / ops.cos(x)),
    Log1p=_in_float32(_log1p),
    Expm1=_in_float32(_expm1),
    Softplus=_in_float32(lambda x: ops.relu(x) + _log1p(ops.exp(-abs(x)))),
    Softsign=_in_float32(lambda x: x / (1 + abs(x))),
    PRelu=lambda x, slope: ops.where(x < 0, x * slope, x),
    LeakyRelu=lambda x, *, alpha=0.01: ops.where(x < 0, x * alpha, x),
    Clip=lambda x, low=None, high=None: ops.clip(x, *map(_scalar, (low, high))),
    Gelu=lambda x, *, approximate="none": ops.gelu(x, approximate),
    # `saturate` and `round_mode` concern only the 8-bit floats, which are refused.
    Cast=lambda x, *, to, saturate=1, round_mode="up": as_type(x, dtype_of(to)),
    CastLike=lambda x, like, *, saturate=1, round_mode="up": as_type(x, like.dtype),
)


def _rounded_away(x: Value, y: Value, remainder: Value) -> Value:
    """Where flooring a quotient differs from truncating it."""
    return (remainder != 0) & ((x < 0) != (y < 0))


@converts("Div")
def _divide(x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return x / y
    return x // y if x.dtype.kind == "u" else x // y + _rounded_away(x, y, x % y)


@converts("Mod")
def _mod(x: Value, y: Value, *, fmod: int = 0) -> Value:
    if not fmod or x.dtype.kind == "u":
        return x % y
    if is_float(x.dtype):
        size = abs(x) % abs(y)
        return ops.where(x == 0, x * (size + 1), ops.where(x < 0, -size, size))
    floored = x % y
    return ops.where(_rounded_away(x, y, floored), floored - y, floored)


@converts("Pow")
def _power(x: Value, y: Value) -> Value:
    if isinstance(y, Constant) and y.ndim == 0 and y.array == 2:
        return x * x
    # float32 would lose the parity of a large whole exponent.
    is_exact = isinstance(y, Constant) and is_float(x.dtype) and (abs(y.array) < 1 << 24).all()
    if is_float(x.dtype) != is_float(y.dtype) and not is_exact:
        return as_type(x.astype("float64") ** y.astype("float64"), x.dtype)
    base = x if x.dtype == y.dtype else widened(x)
    return as_type(base ** as_type(y, base.dtype), x.dtype)


@converts("IsInf")
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


@converts("Gemm")
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    dtype = a.dtype
    if alpha != 1:
        # The product may overflow a half type before it is scaled.
        a, b = widened(a), widened(b)
    a = ops.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a
    y = ops.linear(a, b) if transB else a @ b
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * beta)
    return as_type(y, dtype)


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
    return _log1p(others + (peaks - 1))


def _log_sum_exp(x: Value, axes: Any, keepdims: bool) -> Value:
    x = _as_float(x)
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
    ReduceL2=_reduction(_sum_of(lambda x: ops.square(_as_float(x)), ops.sqrt)),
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
    later_axes = list(range(1, x.ndim - range(x.ndim)[axis]))
    at = ops.expand_dims(positions(x.graph, length_of(x, axis)), later_axes)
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


def _fits_last_axis(x: Value, axis: int, stash_type: int, *weights: Value) -> bool:
    """Whether our one-kernel norms apply. They compute in float32 or wider."""
    is_plain = all(w.ndim == 1 and w.shape != (1,) and w.dtype == x.dtype for w in weights)
    return is_plain and axis in (-1, x.ndim - 1) and stash_type == 1


@converts("LayerNormalization")
def _layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    if outputs == 1 and bias is not None and _fits_last_axis(x, axis, stash_type, scale, bias):
        return ops.layer_norm(x, scale, bias, epsilon)
    # ONNX's own expansion subtracts squared means, which cancels badly.
    axes = list(range(range(x.ndim)[axis], x.ndim))
    normal, mean, inverse = _standardized(widened(x), axes, epsilon)
    y = as_type(normal, x.dtype) * scale
    statistics = [as_type(value, dtype_of(stash_type)) for value in (mean, inverse)[: outputs - 1]]
    return [y if bias is None else y + bias, *statistics]


def _standardized(x: Value, axes: list[int], epsilon: float) -> tuple[Value, Value, Value]:
    mean = ops.mean(x, axes, keepdims=True)
    centred = x - mean
    inverse = ops.rsqrt(ops.mean(centred * centred, axes, keepdims=True) + epsilon)
    return centred * inverse, mean, inverse


@converts("RMSNormalization")
def _rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    fits = _fits_last_axis(x, axis, stash_type, scale)
    return ops.rms_norm(x, scale, epsilon) if fits else NotImplemented


def _per_channel(x: Value, *values: Value) -> list[Value]:
    return [ops.expand_dims(widened(value), list(range(1, x.ndim - 1))) for value in values]


@converts("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    normal, _, _ = _standardized(widened(x), list(range(2, x.ndim)), epsilon)
    scale, bias = _per_channel(x, scale, bias)
    return as_type(normal * scale + bias, x.dtype)


@converts("GroupNormalization")
def _group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Value:
    grouped = ops.reshape(widened(x), [length_of(x, 0), num_groups, -1])
    normal, _, _ = _standardized(grouped, [2], epsilon)
    if opset < 21:
        # Then each group had a scale and a bias, and not each channel.
        return as_type(ops.reshape(normal * scale[:, None] + bias[:, None], lengths(x)), x.dtype)
    scale, bias = _per_channel(x, scale, bias)
    return as_type(ops.reshape(normal, lengths(x)) * scale + bias, x.dtype)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    centred = (wide := widened(x)) - ops.mean(wide, axes or None, keepdims=True)
    deviation = ops.sqrt(ops.mean(centred * centred, axes or None, keepdims=True))
    return as_type(centred / (deviation + epsilon), x.dtype)


@converts("BatchNormalization")
def _batch_norm(
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> Value:
    if training_mode or outputs > 1:
        raise UnsupportedError("training mode")
    scale, bias, mean, variance = _per_channel(x, *statistics)
    return as_type((widened(x) - mean) * ops.rsqrt(variance + epsilon) * scale + bias, x.dtype)


@converts("LpNormalization")
def _lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise UnsupportedError(f"p={p}")
    wide = widened(x)
    total = ops.sum(abs(wide) if p == 1 else wide * wide, axis, keepdims=True)
    norm = total if p == 1 else ops.sqrt(total)
    return as_type(ops.where(norm == 0, 0, wide / norm), x.dtype)


@converts("Dropout")
def _dropout(
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    seed: int = 0,
    ratio: float = 0.5,
    outputs: int,
) -> list[Value]:
    if training is not None and not (isinstance(training, Constant) and not training.array):
        raise UnsupportedError("training mode")
    if outputs == 1:
        return [x]
    return [x, ops.broadcast_to(Constant(x.graph, np.array(True)), lengths(x))]
