"""Operators that work on each element alone."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array, as_dtype, is_float
from ..value import Value
from .recorded import Expected, Mapping, Outputs, Recorded, Unchecked, limits, size

Slack = Callable[..., Any]


def each(
    function: Callable[..., Value], count: int, ulps: float = 0, slack: Slack | None = None
) -> Callable[..., Outputs]:
    """`slack` takes the operator, its inputs, and its result."""

    def mapping(op: Recorded, **fixed: Any) -> Outputs:
        inputs = op.arrays(*"xyz"[:count])
        result = (
            op.run(function, *inputs, **fixed) if ulps else op.run(function, *inputs, wide=None)
        )
        if slack is None or not is_float(result.dtype):
            return [Expected(result, ulps)]
        wide = (x.astype(result.dtype) for x in inputs)
        return [Expected(result, ulps, lambda: slack(op, *wide, result, **fixed))]

    return mapping


def _near_one(op: Recorded, *_: Array) -> float:
    """For a function that is approximated to an absolute error."""
    return 8 * op.fine


def _periodic(op: Recorded, x: Array, _: Array) -> Any:
    return op.fine * (8 + abs(x))


def _logistic(op: Recorded, exponent: Array, result: Array, factor: Any) -> Any:
    """For `factor / (1 + exp(-exponent))`, whose exponential may be rounded, or overflow."""
    return op.eps * np.maximum(-exponent, 0) * abs(result) + factor / limits(op.dtype)[1]


def _swish(x: Value, scale: float) -> Value:
    return ops.silu(x) if scale == 1 else x * ops.sigmoid(x * scale)


def _gelu_slack(op: Recorded, x: Array, y: Array, approximate: str) -> Any:
    # Below zero it is 1 plus a number near -1.
    return np.minimum(op.eps * abs(x) / 2, abs(y)) + 8 * op.fine * abs(x)


def _at_a_step(op: Recorded, x: Array, y: Array) -> Any:
    """Whether rounding `x / y` may take it to the other side of a whole number."""
    return (abs(x / y - np.rint(x / y)) < op.eps * abs(x / y)).astype(float)


swish = each(_swish, 1, 2, lambda op, x, y, scale: _logistic(op, x * scale, y, abs(x)))
_gelu = each(lambda x, approximate: ops.gelu(x, approximate), 1, 2, _gelu_slack)
_scaled = each(lambda x, factor: x * factor, 1, 1.5)


def gelu(op: Recorded) -> Iterator[Outputs]:
    mode = op.params.get("geluMode") if isinstance(op.params, dict) else None
    for approximate in {0: ["tanh"], 1: ["none"]}.get(mode, ["tanh", "none"]):  # type: ignore[arg-type]
        yield _gelu(op, approximate=approximate)


def cast(op: Recorded) -> Outputs:
    (x,), dtype = op.arrays("x"), as_dtype(op.output().dtype)
    result = op.run(ops.astype, x, wide=None, dtype=dtype)
    if is_float(dtype) or not is_float(x.dtype) or dtype.kind == "b":
        return [Expected(result, 1 if is_float(dtype) else 0)]

    def also(actual: Array) -> Any:
        # Devices differ in whether they round or truncate, and in what does not fit.
        wide, fits = x.astype(float), np.iinfo(dtype)
        return (abs(actual - wide) <= 0.5) | ~((wide > fits.min - 1) & (wide < fits.max + 1))

    return [Expected(result, also=also)]


def _with_defaults(mapping: Mapping, attributes: str) -> Mapping:
    def assuming(op: Recorded) -> Any:
        if not op.type.endswith("Operation"):
            op.assumed = f"the default {attributes}"
        return mapping(op)

    return assuming


PLAIN: dict[str, Mapping] = {
    "Abs": each(ops.absolute, 1),
    "Neg": each(ops.negative, 1),
    "Sign": each(ops.sign, 1),
    "Relu": each(ops.relu, 1),
    "Floor": each(ops.floor, 1),
    "Ceil": each(ops.ceil, 1),
    "Rint": each(ops.rint, 1),
    "Identity": each(ops.copy, 1),
    "Square": each(ops.square, 1, 1),
    "Sqrt": each(ops.sqrt, 1, 1),
    "Rsqrt": each(ops.rsqrt, 1, 2),
    "Reciprocal": each(ops.reciprocal, 1, 1),
    "Exp": _with_defaults(each(ops.exp, 1, 1, lambda op, x, y: op.fine * abs(x) * y), "base"),
    "Log": _with_defaults(each(ops.log, 1, 1, _near_one), "base"),
    "Sin": each(ops.sin, 1, 1, _periodic),
    "Cos": each(ops.cos, 1, 1, _periodic),
    "Tanh": each(ops.tanh, 1, 1, _near_one),
    "Erf": each(ops.erf, 1, 1, _near_one),
    "Sigmoid": each(ops.sigmoid, 1, 2, lambda op, x, y: _logistic(op, x, y, 1)),
    "Swish": _with_defaults(lambda op: swish(op, scale=1.0), "scale"),
    "FastGelu": lambda op: swish(op, scale=1.702),
    "Gelu": gelu,
    "Cast": cast,
    "Add": each(ops.add, 2, 1),
    "Sub": each(ops.subtract, 2, 1),
    "Mul": each(ops.multiply, 2, 1),
    "RealDiv": each(ops.divide, 2, 1),
    "Pow": each(ops.power, 2, 1, lambda op, x, y, z: 2 * op.fine * abs(y * np.log(abs(x)) * z)),
    "FloorDiv": each(ops.floor_divide, 2, 1, lambda op, x, y, _: _at_a_step(op, x, y)),
    "FloorMod": each(
        ops.remainder, 2, 1, lambda op, x, y, _: op.fine * abs(x) + _at_a_step(op, x, y) * abs(y)
    ),
    "Maximum": each(ops.maximum, 2),
    "Minimum": each(ops.minimum, 2),
    "Equal": each(ops.equal, 2),
    "NotEqual": each(ops.not_equal, 2),
    "Less": each(ops.less, 2),
    "LessEqual": each(ops.less_equal, 2),
    "Greater": each(ops.greater, 2),
    "GreaterEqual": each(ops.greater_equal, 2),
    "LogicalNot": each(ops.logical_not, 1),
    "LogicalAnd": each(ops.logical_and, 2),
    "LogicalOr": each(ops.logical_or, 2),
    "SelectV2": each(lambda condition, x, y: ops.where(condition != 0, x, y), 3),
}

_ELEWISE = {
    1: "Cast", 3: "Cos", 4: "Sin", 5: "Neg", 7: "LogicalNot", 8: "Add", 9: "Mul", 10: "RealDiv",
    11: "LogicalAnd", 12: "LogicalOr", 13: "Less", 14: "Greater", 15: "Sub", 16: "Equal",
    20: "Tanh",
}  # fmt: skip
_ACTIVATIONS = {1: "Relu", 2: "Gelu", 3: "FastGelu", 5: "Log", 8: "Sigmoid", 9: "FastGelu"}


def elewise(op: Recorded) -> Any:
    if (kind := op.param("elewiseType", int)) == 2:
        return _scaled(op, factor=op.param("mulsParam.varAttr", 0.0))
    if kind == 1 and (asked := op.param("outTensorType", -1)) not in (-1, op.output()._record.code):
        raise Unchecked(f"its output is {op.output().dtype}, but its outTensorType is {asked}")
    if kind not in _ELEWISE:
        raise Unchecked(f"{op.type} with elewiseType={kind} is not covered")
    return PLAIN[_ELEWISE[kind]](op)


def _gated(x: Value, axis: int) -> Value:
    gate, signal = ops.split(x, 2, axis)
    return ops.silu(gate) * signal


def _gated_gradient(gradient: Value, x: Value, axis: int) -> Value:
    gate, signal = ops.split(x, 2, axis)
    slope = ops.sigmoid(gate) * (1 + gate * ops.sigmoid(-gate))
    return ops.concatenate([gradient * signal * slope, gradient * ops.silu(gate)], axis)


def _swiglu(op: Recorded, is_gradient: bool) -> Outputs:
    (gradient, x), axis = op.arrays(is_gradient and "gradient", "x"), op.param("dim", -1)
    if is_gradient:
        result = op.run(_gated_gradient, gradient, x, axis=axis)
    else:
        result = op.run(_gated, x, axis=axis)

    def slack() -> Any:
        gate, signal = np.split(x.astype(float), 2, axis)
        if not is_gradient:
            return _logistic(op, gate, result, abs(gate * signal))
        # The slope is a sum that cancels.
        terms = (1 + abs(gate)) * (3 * op.eps / (1 + np.exp(-gate)) + 1 / limits(op.dtype)[1])
        return np.concatenate([terms * abs(signal), terms], axis) * np.concatenate(
            [size(gradient)] * 2, axis
        )

    return [Expected(result, 2.5, slack)]


def activation(op: Recorded) -> Any:
    if (kind := op.param("activationType", int)) == 4:
        return swish(op, scale=op.param("scale", 1.0))
    if kind in (6, 7):
        return _swiglu(op, is_gradient=kind == 7)
    if kind not in _ACTIVATIONS:
        raise Unchecked(f"{op.type} with activationType={kind} is not covered")
    return PLAIN[_ACTIVATIONS[kind]](op)
