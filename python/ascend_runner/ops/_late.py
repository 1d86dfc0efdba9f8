"""Parameters, such as a new shape, that come from values and so are unknown until a run."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .._arrays import DType
from .._graph.value import Value
from .._native import Error, UnsupportedError
from ._operands import apply, value_of

Length: TypeAlias = int | Value

# What an operator holds until the real parameter is known. It is valid in every place.
_STAND_IN = 1


def has_values(param: object) -> bool:
    return isinstance(param, Value) or (
        isinstance(param, list | tuple) and any(map(has_values, param))
    )


def static_length(numbers: Value) -> int:
    """How many numbers a parameter holds. That decides a rank, so it cannot be dynamic."""
    if numbers.ndim > 1:
        raise Error(f"given {numbers!r}, expected a number or a list of them")
    (length,) = numbers.shape or (1,)
    if not isinstance(length, int):
        raise UnsupportedError(f"given {numbers!r}, whose dynamic length leaves the rank unknown")
    if length > 8:
        raise Error(f"given {numbers!r}, expected at most one number for each of 8 axes")
    return length


def unknown(x: Value, added_axes: int) -> list[None]:
    if value_of(x).ndim + added_axes < 0:
        raise Error(f"given {-added_axes} axes, but {x!r} has only {x.ndim}")
    return [None] * (x.ndim + added_axes)


def as_parameter(value: Value) -> Value:
    if value.dtype.kind not in "iu":
        raise Error(f"given {value!r} as a parameter, expected integers")
    if value.dtype not in (np.int32, np.int64):
        signed = apply("Cast", value, dtype=np.dtype("int64"))
        if value.dtype != np.uint64:
            return signed
        return apply("Where", signed < 0, np.int64(np.iinfo(np.int64).max), signed)
    return apply("Duplicate", value) if value.graph._core.is_variable(value._index) else value


def apply_late(
    op: str,
    inputs: Value | list[Value],
    dims: Sequence[object],
    dtypes: Sequence[DType] = (),
    /,
    **params: Any,
) -> list[Value]:
    """Add a node whose parameters may hold values. Each output has `dims`, as far as known."""
    x, *others = inputs if isinstance(inputs, list) else [inputs]
    late: dict[str, Value] = {}

    def set_aside(place: str, param: object) -> object:
        if isinstance(param, list | tuple):
            return [set_aside(f"{place}/{at}", item) for at, item in enumerate(param)]
        if not isinstance(param, Value):
            return param
        if param.ndim and place.count("/") > 1:
            raise Error(f"given {param!r} where one number is expected")
        late[place] = as_parameter(param)
        return [_STAND_IN] * static_length(param) if param.ndim else _STAND_IN

    params = {name: set_aside(f"/{name}", param) for name, param in params.items()}
    known = [int(dim) if isinstance(dim, int | np.integer) and dim >= 0 else None for dim in dims]
    declared = [(dtype, known) for dtype in dtypes or [value_of(x).dtype]]
    return x.graph._apply(op, [x, *others], late, declared if late else (), **params)
