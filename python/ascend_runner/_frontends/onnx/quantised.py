"""Converters of quantised operators. Their products are exact, in integers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from ... import ops
from ..._graph.value import Value
from ..._native import UnsupportedError
from ...ops._operands import apply
from ...ops.selection import positions
from ...ops.shapes import length_of
from ..values import Constant, as_type, channelwise, contents, widened
from . import narrow
from .converters import (
    CONVERTERS,
    carrier_of,
    converts,
    dtype_of,
    first,
    type_of,
    typed,
    with_attributes_of,
)
from .vision import average_pool, conv

_FLOAT32 = np.dtype("float32")
Maybe = Value | None


def _spread(x: Value, numbers: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, for the whole tensor, or by position or block along `axis`."""
    if not block_size or numbers.ndim < x.ndim:
        return channelwise(x, numbers, axis)
    return ops.take(numbers, positions(x.graph, length_of(x, axis)) // block_size, axis)


def _rounded(x: Value, zero: Maybe, code: int, saturates: bool = True) -> Value:
    if carrier_of(code).kind not in "iu":
        return narrow.cast(x if zero is None else x + as_type(zero, x.dtype), code, saturates)
    y, limits = ops.rint(widened(x)), narrow.limits_of(code)
    y = y if zero is None else y + as_type(zero, y.dtype)
    return typed(ops.clip(y, float(limits.min), float(limits.max)).astype(carrier_of(code)), code)


@converts("QuantizeLinear")
@converts("com.microsoft.QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Maybe = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = (
        dtype_of(precision) if precision else scale.dtype if scale.dtype.kind != "i" else _FLOAT32
    )
    quotient = as_type(x, dtype) / _spread(x, as_type(scale, dtype), axis, block_size)
    code = (output_dtype or TensorProto.UINT8) if zero is None else type_of(zero)
    return _rounded(
        quotient, zero if zero is None else _spread(x, zero, axis, block_size), code, bool(saturate)
    )


@converts("DequantizeLinear")
@converts("com.microsoft.DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Maybe = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    y = as_type(x, _FLOAT32)
    y = y if zero is None else y - _spread(x, as_type(zero, _FLOAT32), axis, block_size)
    y = y * _spread(x, as_type(scale, _FLOAT32), axis, block_size)
    return as_type(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def _quantize_dynamically(x: Value) -> list[Value]:
    least, most = (
        apply("Reduce", x, function=f, axis=None, keepdims=False, allows_empty=True)
        for f in ("min", "max")
    )
    least, most = ops.minimum(least, 0), ops.maximum(most, 0)
    scale = ops.where(least == most, 1, (most - least) / 255)
    zero = ops.rint(ops.clip(-least / scale, 0, 255)).astype("uint8")
    return [quantize(x, scale, zero), scale, zero]


def _centred(x: Value, zero: Maybe, axis: int) -> Value:
    if x.dtype.itemsize != 1:
        raise UnsupportedError(f"a product of {x.dtype}")
    y = x.astype("int16")
    return (
        y
        if zero is None
        else y
        - (zero.astype("int16") if zero.ndim > 1 else channelwise(x, zero.astype("int16"), axis))
    )


@converts("MatMulInteger")
def _integer_product(a: Value, b: Value, a_zero: Maybe = None, b_zero: Maybe = None) -> Value:
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    y = apply(
        "IntegerMatMul", _centred(a, a_zero, -2), ops.swapaxes(_centred(b, b_zero, -1), -1, -2)
    )
    return ops.squeeze(y, added) if added else y


def _requantized(total: Value, factor: Value, zero: Value) -> Value:
    return _rounded(total.astype("float32") * factor, channelwise(total, zero), type_of(zero))


@converts("QLinearMatMul")
def _linear_product(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    by_row = widened(a_scale if a_scale.ndim > 1 else channelwise(a, a_scale, -2))
    return _requantized(
        _integer_product(a, b, a_zero, b_zero), by_row * widened(b_scale) / widened(scale), zero
    )


@converts("ConvInteger")
@with_attributes_of(conv)
def _integer_conv(*inputs: Any, **attributes: Any) -> Value:
    x, weight, x_zero, weight_zero, bias = first(5, inputs)
    return conv(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), bias, **attributes)


@converts("QLinearConv")
@with_attributes_of(conv)
def _linear_conv(*inputs: Any, **attributes: Any) -> Value:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    total = _integer_conv(x, weight, x_zero, weight_zero, *bias, **attributes)
    return _requantized(total, channelwise(total, x_scale * weight_scale / scale), zero)


@converts("com.microsoft.MatMulIntegerToFloat")
def _scaled_product(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Maybe = None,
    b_zero: Maybe = None,
    bias: Maybe = None,
) -> Value:
    y = _integer_product(a, b, a_zero, b_zero).astype("float32") * (
        widened(a_scale) * widened(b_scale)
    )
    return as_type(y if bias is None else y + bias, a_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    a: Value, b: Value, b_scale: Value, b_zero: Maybe = None, bias: Maybe = None
) -> Value:
    quantized, a_scale, a_zero = _quantize_dynamically(a)
    return _scaled_product(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("com.microsoft.QGemm")
def _quantized_gemm(*inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = first(9, inputs)
    total = _integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    total, factor = total if bias is None else total + bias, a_scale * b_scale * alpha
    return (
        total.astype("float32") * factor
        if scale is None
        else _requantized(total, factor / scale, zero)
    )


def _unpacked(x: Value, bits: int) -> Any:
    """Each byte's numbers along the last axis, lowest first."""
    packed = contents(x, "packed weights")
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype="uint8") & (1 << bits) - 1
    return parts.reshape(*packed.shape[:-1], -1)


@converts("com.microsoft.MatMulNBits")
def _packed_product(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Maybe = None,
    groups: Maybe = None,
    bias: Maybe = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits={bits}")
    blocks = np.arange(K) // block_size if groups is None else contents(groups, "groups")[:K]
    centres: Any = 1 << bits - 1
    if zeros is not None:
        is_packed = zeros.dtype == np.uint8
        centres = (_unpacked(zeros, bits) if is_packed else contents(zeros, "zero points")).reshape(
            N, -1
        )[:, blocks]
    weight = _unpacked(packed, bits).reshape(N, -1)[:, :K].astype("float32") - centres
    weight = (weight * contents(scales, "scales").reshape(N, -1)[:, blocks]).astype(a.dtype)
    name = packed.name if isinstance(packed, Constant) else None
    return ops.linear(a, Constant(a.graph, weight, name and f"{name}, dequantized"), bias)


def _between_quantizers(function: Callable[..., Value]) -> Callable[..., Value]:
    """Each operand comes with its scale and zero point, and those of the result come last."""

    @with_attributes_of(function)
    def convert(*inputs: Any, **attributes: Any) -> Value:
        count = len(inputs) // 3 - (len(inputs) % 3 == 0)
        operands = [dequantize(*inputs[3 * at : 3 * at + 3]) for at in range(count)]
        code = type_of(inputs[0])
        return quantize(function(*operands, **attributes), *inputs[3 * count :], output_dtype=code)

    return convert


def _global_mean(x: Value, *, channels_last: int = 0) -> Value:
    return ops.mean(x, range(1, x.ndim - 1) if channels_last else range(2, x.ndim), keepdims=True)


@converts("com.microsoft.QLinearConcat")
def _concat(scale: Value, zero: Value, *inputs: Any, axis: int) -> Value:
    parts = [dequantize(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return quantize(ops.concatenate(parts, axis), scale, zero)


_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "Add": ops.add,
    "Mul": ops.multiply,
    "Sigmoid": ops.sigmoid,
    "LeakyRelu": lambda x, *, alpha=0.01: apply("LeakyRelu", x, alpha=alpha),
    "AveragePool": average_pool,
    "GlobalAveragePool": _global_mean,
}
CONVERTERS.update(
    {f"com.microsoft.QLinear{x}": _between_quantizers(y) for x, y in _ON_FLOATS.items()}
)
