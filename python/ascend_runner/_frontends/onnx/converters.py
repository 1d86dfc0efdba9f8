"""The table of converters.

A converter takes a node's inputs by position, with None for one that is left out, and its
attributes by keyword. An attribute that it does not name is refused. It may also ask for `opset`,
and for `outputs`, their count. It returns values or arrays, or NotImplemented to have ONNX's own
definition of the operator expanded.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto, helper

from ..._arrays import DType
from ..._native import UnsupportedError

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}

_TYPES = "FLOAT FLOAT16 BFLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"


def converts(op_type: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS[op_type] = converter
        return converter

    return register


def dtype_of(code: int) -> DType:
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
    if name not in _TYPES.split():
        raise UnsupportedError(f"the type {name}")
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))
