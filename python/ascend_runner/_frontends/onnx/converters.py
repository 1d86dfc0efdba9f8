"""The table of converters.

A converter takes a node's inputs by position, with None for one that is left out, and its
attributes by keyword. An attribute that it does not name is refused. It may also ask for `opset`,
for `outputs`, their count, for `graph`, and for `scope`, which adds subgraphs. It returns values or
arrays, or NotImplemented to have ONNX's own definition of the operator expanded. An operator of
another domain is listed as `domain.Name`.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
from onnx import TensorProto, helper

from ..._arrays import DType
from ..._graph.value import Value
from ..._native import UnsupportedError
from ..values import Constant

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}

_TYPES = "FLOAT FLOAT16 BFLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"


def converts(op_type: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS[op_type] = converter
        return converter

    return register


@cache
def keywords(converter: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(converter).parameters.values()
    own = {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}
    return own | getattr(converter, "passed_on", set())


def with_attributes_of(other: Callable[..., Any]) -> Callable[[Converter], Converter]:
    """For a converter that passes its further keyword arguments on."""

    def mark(converter: Converter) -> Converter:
        vars(converter)["passed_on"] = keywords(other)
        return converter

    return mark


def _type_name(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)


def dtype_of(code: int) -> DType:
    if _type_name(code) not in _TYPES.split():
        raise UnsupportedError(f"the type {_type_name(code)}")
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def carrier_of(code: int) -> DType:
    """The dtype that holds a type inside a graph. For one of 8 bits or fewer, it is wider."""
    name = _type_name(code)
    if name.startswith(("FLOAT8", "FLOAT6", "FLOAT4")):
        return np.dtype("float32" if name == "FLOAT8E8M0" else "float16")
    return np.dtype(f"{name[:-1].lower()}8") if name.endswith(("INT4", "INT2")) else dtype_of(code)


def type_of(x: Value) -> int:
    """ONNX's type of a value, which its dtype may only carry."""
    return int(getattr(x, "narrow_type", 0) or helper.np_dtype_to_tensor_dtype(x.dtype))


class _Narrow(Value):
    narrow_type: int


def typed(x: Value, code: int) -> Value:
    if code == type_of(x):
        return x
    marked: Any = (
        Constant(x.graph, x.array, x.name)
        if isinstance(x, Constant)
        else _Narrow(x.graph, x._index)
    )
    marked.narrow_type = code
    return cast(Value, marked)


class Items(tuple[Value, ...]):
    """A sequence of tensors. How many it has is known when the graph is built."""


NOTHING = Items()
"""An optional with no element. One that has an element is that element."""


def first(count: int, inputs: Sequence[Any]) -> list[Any]:
    """So many inputs, with None for those that are left out at the end."""
    return [*inputs, *[None] * count][:count]


def choice(name: str, given: str, *known: str) -> str:
    if given not in known:
        raise UnsupportedError(f"{name}={given!r}")
    return given
