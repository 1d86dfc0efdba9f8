"""Converters of the normalisations."""

from collections.abc import Sequence
from typing import Any

from ... import ops
from ..._graph.value import Value
from ..._native import UnsupportedError
from ...ops._operands import apply, apply_many
from ...ops.shapes import axis_index, length_of
from ..values import as_type, lengths, widened
from .converters import converts, dtype_of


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
    axes = list(range(axis_index(axis, x.ndim), x.ndim))
    normal, *statistics = apply_many(
        "Standardize", x, axis=axes, eps=epsilon, has_statistics=outputs > 1
    )
    y = normal * scale
    statistics = [as_type(value, dtype_of(stash_type)) for value in statistics[: outputs - 1]]
    return [y if bias is None else y + bias, *statistics]


def _standardized(x: Value, axes: list[int], epsilon: float) -> Value:
    return apply("Standardize", x, axis=axes, eps=epsilon, has_statistics=False)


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
    normal = _standardized(widened(x), list(range(2, x.ndim)), epsilon)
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
    normal = _standardized(grouped, [2], epsilon)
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
