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
def layer_norm(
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
        return [ops.layer_norm(x, scale, bias, epsilon)]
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
@converts("SimplifiedLayerNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    if _fits_last_axis(x, axis, stash_type, scale):
        return ops.rms_norm(x, scale, epsilon)
    wide, axes = widened(x), range(axis_index(axis, x.ndim), x.ndim)
    return (
        as_type(wide / ops.sqrt(ops.mean(wide * wide, axes, keepdims=True) + epsilon), scale.dtype)
        * scale
    )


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
    spatial: int = 1,
    outputs: int,
) -> list[Value]:
    if outputs > 1 and not training_mode:
        raise UnsupportedError("training mode before opset 14")
    scale, bias, mean, variance = (
        _per_channel(x, *statistics) if spatial else map(widened, statistics)
    )
    wide, running = widened(x), []
    if training_mode:
        axes = [0, *range(2, x.ndim)]
        mean = ops.mean(wide, axes, keepdims=True)
        variance = ops.mean(ops.square(wide - mean), axes, keepdims=True)
        pairs = zip(statistics[2:], (mean, variance), strict=True)
        running = [
            as_type(old * momentum + new.reshape(-1) * (1 - momentum), old.dtype)
            for old, new in pairs
        ]
    # As one factor and one shift, which a convolution can take in. PyTorch computes it so too.
    factor = scale * ops.rsqrt(variance + epsilon)
    return [as_type(wide * factor + (bias - mean * factor), x.dtype), *running][:outputs]


@converts("LpNormalization")
def _lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise UnsupportedError(f"p={p}")
    wide = widened(x)
    total = ops.sum(abs(wide) if p == 1 else wide * wide, axis, keepdims=True)
    norm = total if p == 1 else ops.sqrt(total)
    return as_type(ops.where(norm == 0, 0, wide / norm), x.dtype)
