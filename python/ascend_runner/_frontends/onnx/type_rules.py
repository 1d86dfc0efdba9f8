"""ONNX promotes no types. Our operators do, so a node that breaks its rules has to be refused."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..._graph.value import Value
from ..._native import Error


def _bound(formals: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[Any, Value]]:
    """Each value with its parameter. The last parameter may take several."""
    for place, value in enumerate(values if formals else ()):
        formal = formals[min(place, len(formals) - 1)]
        is_own = place < len(formals) or formal.option.name == "Variadic"
        if isinstance(value, Value) and is_own and formal.is_homogeneous:
            yield formal, value


def check_types(schema: Any, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> None:
    """Inputs and outputs that share a type parameter have to share a dtype."""
    if schema is None:
        return
    firsts: dict[str, tuple[Any, Value]] = {}
    for formal, value in _bound(schema.inputs, inputs):
        first, other = firsts.setdefault(formal.type_str, (formal, value))
        if value.dtype != other.dtype:
            raise Error(
                f"given {other.dtype} as {first.name} and {value.dtype} as {formal.name}, "
                "expected the same type"
            )
    for formal, value in _bound(schema.outputs, outputs):
        first, other = firsts.get(formal.type_str, (formal, value))
        if value.dtype != other.dtype:
            raise Error(f"given {other.dtype} as {first.name}, for which it is not defined")
