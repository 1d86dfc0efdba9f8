"""Rounding to ONNX's types of 8 bits and fewer. A wider dtype carries the results exactly."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from ... import ops
from ..._graph.value import Value
from ..._native import UnsupportedError
from ..values import as_type
from .converters import carrier_of, typed


def limits_of(code: int) -> Any:
    dtype = helper.tensor_dtype_to_np_dtype(code)
    return (ml_dtypes.iinfo if carrier_of(code).kind in "iu" else ml_dtypes.finfo)(dtype)


def _to_small_float(x: Value, code: int, saturates: bool) -> Value:
    if code == TensorProto.FLOAT8E8M0:
        raise UnsupportedError("rounding to the type FLOAT8E8M0")
    info = limits_of(code)
    exponents, most = np.arange(info.minexp, info.maxexp + 1), float(info.max)
    # Next to a power of 2 the logarithm may fall either way, and both spacings round alike there.
    exponent = ops.floor(ops.log(abs(x)) / math.log(2)) - info.minexp
    at = ops.clip(ops.where(x == x, exponent, 0), 0, len(exponents) - 1).astype("int32")
    spacing = ops.take((2.0 ** (exponents - info.nmant)).astype(x.dtype), at)
    y = ops.rint(x / spacing) * spacing
    if saturates or info.bits < 8:
        return ops.clip(y, -most, most)
    return ops.where(abs(y) > most, y * (np.inf if code == TensorProto.FLOAT8E5M2 else np.nan), y)


def cast(x: Value, code: int, saturates: bool = True) -> Value:
    carrier = carrier_of(code)
    if carrier == helper.tensor_dtype_to_np_dtype(code):
        return typed(as_type(x, carrier), code)
    if carrier.kind in "iu":
        least, most = int(limits_of(code).min), int(limits_of(code).max)
        y = (x.astype("int64") - least) % (most - least + 1) + least
    else:
        y = _to_small_float(
            x if x.dtype == np.float64 else as_type(x, np.dtype("float32")), code, saturates
        )
    return typed(as_type(y, carrier), code)
