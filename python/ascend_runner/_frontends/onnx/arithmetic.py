"""Converters of element-wise operators and products."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ... import ops
from ..._arrays import is_float
from ..._graph.value import Value
from ..._native import Error
from ...ops._operands import apply
from .. import host
from ..values import Constant, as_type, widened
from . import narrow
from .converters import CONVERTERS, choice, converts, dtype_of, type_of


def _formula(name: str) -> Callable[[Value], Value]:
    return lambda x: apply("Formula", x, function=name)


def _variadic(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *xs: reduce(function, xs)


def _scalar(x: Value | None) -> Value | None:
    return x.reshape(()) if x is not None and x.ndim else x


def as_float(x: Value) -> Value:
    return widened(x) if is_float(x.dtype) else x.astype("float64")


def _selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return apply("Elu", x, alpha=alpha, scale=gamma, width=1)


_FORMULAS = "Tan Log1p Expm1 Softplus Softsign Mish Asin Acos Sinh Cosh Asinh Acosh Atanh"
_SAME: dict[str, Callable[..., Value]] = {
    "Abs": ops.absolute, "Neg": ops.negative, "Sign": ops.sign, "Floor": ops.floor,
    "Ceil": ops.ceil, "Round": ops.rint, "Sqrt": ops.sqrt, "Exp": ops.exp, "Log": ops.log,
    "Sin": ops.sin, "Cos": ops.cos, "Tanh": ops.tanh, "Erf": ops.erf, "Relu": ops.relu,
    "Sigmoid": ops.sigmoid, "Reciprocal": ops.reciprocal, "IsNaN": ops.isnan,
    "Not": ops.logical_not, "And": ops.logical_and, "Or": ops.logical_or, "Xor": ops.logical_xor,
    "Add": ops.add, "Sub": ops.subtract, "Mul": ops.multiply, "MatMul": ops.matmul,
    "Equal": ops.equal, "Less": ops.less, "LessOrEqual": ops.less_equal, "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal, "Where": ops.where, "BitwiseNot": ops.invert,
    "BitwiseAnd": ops.bitwise_and, "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor,
}  # fmt: skip
CONVERTERS.update(
    _SAME,
    Sum=lambda *xs: as_type(reduce(ops.add, map(widened, xs)), xs[0].dtype),
    Max=_variadic(ops.maximum),
    Min=_variadic(ops.minimum),
    Mean=lambda *xs: as_type(reduce(ops.add, map(widened, xs)) / len(xs), xs[0].dtype),
    **{x: _formula(x.lower()) for x in _FORMULAS.split()},
    Atan=lambda x: apply("Unary", x, function="atan"),
    HardSigmoid=lambda x, *, alpha=0.2, beta=0.5: apply(
        "HardSigmoid", x, alpha=alpha, beta=beta, is_swish=False
    ),
    HardSwish=lambda x: apply("HardSigmoid", x, alpha=1 / 6, beta=0.5, is_swish=True),
    Einsum=lambda *xs, equation: ops.einsum(equation, *xs),
    Det=lambda x: host.DETERMINANT(x),
    Elu=lambda x, *, alpha=1.0: apply("Elu", x, alpha=alpha, scale=1, width=1),
    Celu=lambda x, *, alpha=1.0: apply("Elu", x, alpha=alpha, scale=1, width=alpha),
    Selu=_selu,
    PRelu=lambda x, slope: ops.where(x < 0, x * slope, x),
    LeakyRelu=lambda x, *, alpha=0.01: apply("LeakyRelu", x, alpha=alpha),
    Gelu=lambda x, *, approximate="none": ops.gelu(x, approximate),
    # `round_mode` concerns only FLOAT8E8M0, to which nothing is rounded.
    Cast=lambda x, *, to, saturate=1, round_mode="up": narrow.cast(x, to, saturate),
    CastLike=lambda x, y, *, saturate=1, round_mode="up": narrow.cast(x, type_of(y), saturate),
)


@converts("Clip")
def _clip(
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    return ops.clip(x, min if low is None else _scalar(low), max if high is None else _scalar(high))


@converts("BitCast")
def _bit_cast(x: Value, *, to: int) -> Any:
    if dtype_of(to).itemsize != dtype_of(type_of(x)).itemsize:
        raise Error(f"given {x.dtype} and {dtype_of(to)}, expected types of one size")
    return host.BIT_CAST(x, dtype=dtype_of(to).name)


@converts("BitShift")
def _shift(x: Value, amount: Value, *, direction: str) -> Value:
    bits, is_signed = 8 * x.dtype.itemsize, x.dtype.kind == "i"
    powers = np.left_shift(np.ones((), x.dtype), np.arange(bits, dtype=x.dtype))
    fits = (amount >= 0) & (amount < bits)
    if choice("direction", direction, "LEFT", "RIGHT") == "LEFT":
        return ops.where(fits, x * ops.take(powers, ops.where(fits, amount, 0)), 0)
    # The highest power is negative in a signed type, and that shift leaves only the sign.
    fits = fits & (amount < bits - is_signed)
    sign = -as_type(x < 0, x.dtype) if is_signed else 0
    return ops.where(fits, x // ops.take(powers, ops.where(fits, amount, 0)), sign)


def _rounded_away(x: Value, y: Value, remainder: Value) -> Value:
    """Where flooring a quotient differs from truncating it."""
    return (remainder != 0) & ((x < 0) != (y < 0))


def _divisor(y: Value) -> Value:
    """Integer division by 0 has no result in ONNX. Ours, like NumPy's, would give 0."""
    if is_float(y.dtype):
        return y
    expected = "a divisor other than 0"
    if not isinstance(y, Constant):
        return apply("Require", y, ops.all(y), expected=expected)
    if not y.array.all():
        raise Error(f"expected {expected}")
    return y


@converts("Div")
def _divide(x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return x / y
    y = _divisor(y)
    return x // y if x.dtype.kind == "u" else x // y + _rounded_away(x, y, x % y)


@converts("Mod")
def _mod(x: Value, y: Value, *, fmod: int = 0) -> Value:
    y = _divisor(y)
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
def gemm(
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
