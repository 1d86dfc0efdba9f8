"""Norms, softmax and reductions."""

import math
from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array, is_float
from ..value import Value
from .engine import FLOAT64
from .recorded import Expected, Mapping, Outputs, Recorded, Unchecked, size

_SECTIONS = {1: "normParam", 2: "preNormParam", 3: "postNormParam"}


def _section(op: Recorded) -> tuple[int, str]:
    if (kind := op.param("layerType", int)) not in _SECTIONS:
        raise Unchecked(f"{op.type} with layerType={kind} is not covered")
    op.require(**{f"{_SECTIONS[kind]}__quantType": 0})
    return kind, _SECTIONS[kind]


def _total(x: Value, bias: Value | None, residual: Value, zoom: float) -> Value:
    return (x if bias is None else x + bias.reshape(-1)) + (
        residual if zoom == 1 else residual * zoom
    )


def _with_residual(op: Recorded, x: Array, bias: Any, residual: Any, zoom: float) -> Expected:
    if residual is None:
        return Expected(x)
    roundings = 1 + (bias is not None) + 2 * (zoom != 1)

    def slack() -> Any:
        terms = size(x) + abs(zoom) * size(residual) + (0 if bias is None else size(bias).ravel())
        return (roundings - 1) * op.eps / 2 * terms

    return Expected(op.run(_total, x, bias, residual, zoom=zoom), 1, slack)


def _normalised(x: Value, gamma: Value, beta: Value | None, eps: float, offset: bool) -> Value:
    gamma = (gamma + 1 if offset else gamma).astype(x.dtype)
    if beta is None:
        return ops.rms_norm(x, gamma, eps)
    return ops.layer_norm(x, gamma, beta.astype(x.dtype), eps)


def _norm(
    op: Recorded, total: Expected, width: int, gamma: Any, beta: Any, eps: float, offset: bool
) -> Expected:
    rows = total.value.reshape(total.value.size // max(width, 1), width)
    gamma, beta = (x if x is None else np.resize(x, width) for x in (gamma, beta))
    result = op.run(_normalised, rows, gamma, beta, eps=eps, offset=offset)

    def slack() -> Any:
        x, scale = rows.astype(FLOAT64), abs(gamma.astype(FLOAT64) + offset)
        mean = 0 if beta is None else x.mean(1, keepdims=True)
        inverse = 1 / np.sqrt(np.square(x - mean).mean(1, keepdims=True) + eps)
        # What the rounding of a residual sum, and of the mean, moves each element by.
        moved = (total.slack() + total.ulps * op.eps / 2 * size(total.value)).reshape(x.shape)
        moved = moved + moved.mean(1, keepdims=True) if total.ulps else moved
        if beta is not None:
            moved = (
                moved
                + op.eps / 2 * abs(mean)
                + op.summing(width, abs(x).mean(1)[:, None], abs(mean))
            )
        # The variance may be taken as the mean square less the squared mean.
        variance = op.summing(width, 1, 1) + 8 * op.fine * np.square(mean * inverse)
        relative = (2 + offset / 2) * op.eps + variance
        return ((relative * abs(x - mean) + moved) * inverse * scale).reshape(total.value.shape)

    return Expected(result.reshape(total.value.shape), 1, slack)


def _inverse_root(x: Value, eps: float) -> Value:
    x = x if x.dtype.itemsize > 2 else x.astype("float32")
    return ops.rsqrt(ops.mean(x * x, -1) + eps)


def rms_norm(op: Recorded) -> Outputs:
    kind, section = _section(op)
    eps, has_bias = op.param(f"{section}.epsilon", 1e-5), op.param(f"{section}.hasBias", False)
    x, bias, residual, gamma = op.arrays(
        "x", kind > 1 and has_bias and "bias", kind > 1 and "residual", "gamma"
    )
    has_rstd = kind == 1 and op.param("normParam.rstd", False)
    is_gemma = kind == 1 and op.param("normParam.modelType", 0) == 1
    width, total = gamma.size if has_rstd else x.shape[-1], _with_residual(op, x, bias, residual, 1)
    if gamma.size != width:
        raise Unchecked(f"gamma has {gamma.size} elements, expected {width}")
    normed = _norm(op, total, width, gamma, None, eps, is_gemma)
    if has_rstd:
        rstd = op.run(_inverse_root, x.reshape(-1, width), eps=eps)
        return [normed, Expected(rstd, 2, lambda: op.summing(width, rstd, rstd))]
    return [normed, total] if kind == 2 else [normed]


def layer_norm(op: Recorded) -> Outputs:
    kind, section = _section(op)
    x, residual, gamma, beta = op.arrays("x", kind > 1 and "residual", "gamma", "beta")
    width = math.prod(x.shape[op.param("normParam.beginNormAxis", 0) if kind == 1 else -1 :])
    if gamma.size != beta.size or width % max(gamma.size, 1):
        raise Unchecked(f"gamma and beta have {gamma.size} and {beta.size} elements, not {width}")
    total = _with_residual(op, x, None, residual, op.param(f"{section}.zoomScaleValue", 1.0))
    normed = _norm(op, total, width, gamma, beta, op.param(f"{section}.epsilon", 1e-5), False)
    return [normed, total] if kind == 2 else [normed]


def softmax(op: Recorded) -> Outputs:
    (x,) = op.arrays("x")
    axes = sorted(range(x.ndim)[axis] for axis in op.param("axes", list))
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        raise Unchecked(f"its axes {axes} are not consecutive")
    parts = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
    rows = x.reshape([math.prod(part) for part in parts])
    result = op.run(ops.softmax, rows, axis=1)

    def slack() -> Any:
        wide = rows.astype(FLOAT64)
        # The distance from the largest may be rounded before its exponential is taken.
        moved = (
            result * np.nan_to_num(wide.max(1, keepdims=True, initial=-np.inf) - wide) * op.eps / 2
        )
        shared = moved.sum(1, keepdims=True) + op.summing(rows.shape[1], 1, 1)
        return (moved + result * shared).reshape(x.shape)

    return [Expected(result.reshape(x.shape), 2, slack)]


def reducing(name: str) -> Mapping:
    def mapping(op: Recorded) -> Outputs:
        (x,), axis, function = op.arrays("x"), op.param("axis", list), getattr(ops, name)
        if name not in ("sum", "mean", "prod") or not is_float(x.dtype):
            return [Expected(op.run(function, x, wide=None, axis=axis))]
        result = op.run(function, x, axis=axis)
        count = x.size // max(result.size, 1)
        if name == "prod":
            return [Expected(result, 1, lambda: count * op.fine * abs(result))]

        def slack() -> Any:
            return op.summing(count, op.run(function, size(x), axis=axis), abs(result))

        return [Expected(result, 1, slack)]

    return mapping


def reduce(op: Recorded) -> Any:
    if (name := {1: "max", 2: "min", 3: "sum"}.get(kind := op.param("reduceType", int))) is None:
        raise Unchecked(f"{op.type} with reduceType={kind} is not covered")
    return reducing(name)(op)


def cumsum(op: Recorded) -> Outputs:
    op.require(exclusive=False, reverse=False)
    (x,), (axis,) = op.arrays("x"), op.param("axes", list)
    result = op.run(ops.cumsum, x, axis=axis)
    if not is_float(x.dtype):
        return [Expected(result)]

    def slack() -> Any:
        terms = op.run(ops.cumsum, size(x), axis=axis)
        return op.summing(x.shape[axis], terms, np.maximum.accumulate(abs(result), axis))

    return [Expected(result, 1, slack)]
