"""Turning operands into values of one graph, with NumPy's type promotion."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import BFLOAT16, BOOL, DType, as_contiguous
from .._native import Error, UnsupportedError
from ..graph import Graph, caller
from ..value import Value

Operand: TypeAlias = Value | ArrayLike
Axes: TypeAlias = int | Sequence[int]

P = ParamSpec("P")
R = TypeVar("R")


def operator(function: Callable[P, R]) -> Callable[P, R]:
    """Make errors name the operator and the line that called it."""

    @wraps(function)
    def named(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Error as error:
            line = "{}:{}".format(*caller())
            if line in str(error):
                raise
            raise type(error)(f"{function.__name__} ({line}): {error}") from None

    return named


def graph_of(*operands: object) -> Graph:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.graph
    given = ", ".join(type(operand).__name__ for operand in operands)
    raise Error(f"given ({given}), expected at least one value of a graph")


def as_value(graph: Graph, operand: Operand, dtype: DType | None = None) -> Value:
    """Arrays become constants. Python numbers and lists take `dtype`; nothing else is converted."""
    return operand if isinstance(operand, Value) else graph._literal(as_contiguous(operand, dtype))


def apply(op: str, *operands: Operand, **params: Any) -> Value:
    """Add a node with one output."""
    return apply_many(op, *operands, **params)[0]


def apply_many(op: str, *operands: Operand, **params: Any) -> list[Value]:
    graph = graph_of(*operands)
    return graph._apply(op, [as_value(graph, operand) for operand in operands], **params)


def value_of(operand: Value) -> Value:
    """Check an operand that has to be a value, because it is the only one."""
    graph_of(operand)
    return operand


def cast(graph: Graph, operand: Operand, dtype: DType) -> Value:
    if type(operand) in (int, float) and dtype == BOOL:
        operand = bool(operand)
    value = as_value(graph, operand, dtype if type(operand) in (bool, int, float) else None)
    return value if value.dtype == dtype else apply("Cast", value, dtype=dtype)


def _prepared(graph: Graph, operands: Sequence[Operand]) -> list[Any]:
    """Everything as a value, except Python's numbers, which adapt to the other operands."""
    return [x if type(x) in (int, float) else as_value(graph, x) for x in operands]


def promote_for(ufunc: np.ufunc, *operands: Operand) -> list[Value]:
    """Cast the operands to the dtype in which NumPy would compute `ufunc`."""
    graph = graph_of(*operands)
    prepared = _prepared(graph, operands)
    given = [x.dtype if isinstance(x, Value) else type(x) for x in prepared]
    # Not every version of ml_dtypes keeps these in bfloat16, and none does for matmul.
    if (
        all(x is int or x is float or x == BFLOAT16 for x in given)
        and "logical" not in ufunc.__name__
    ):
        return [cast(graph, x, BFLOAT16) for x in prepared]
    names = ", ".join(getattr(x, "__name__", str(x)) for x in given)
    try:
        *dtypes, _ = ufunc.resolve_dtypes((*given, None))
    except TypeError:
        raise Error(f"given {names}, for which NumPy does not define it") from None
    if len(set(dtypes)) > 1:
        raise UnsupportedError(f"given {names}, which no one dtype holds exactly; cast one of them")
    return [cast(graph, x, dtypes[0]) for x in prepared]


def promote(*operands: Operand, graph: Graph | None = None) -> list[Value]:
    """Cast the operands to their common dtype."""
    graph = graph or graph_of(*operands)
    prepared = _prepared(graph, operands)
    dtypes = [x.dtype for x in prepared if isinstance(x, Value)]
    numbers = [x for x in prepared if not isinstance(x, Value)]
    try:
        common = BFLOAT16 if set(dtypes) == {BFLOAT16} else np.result_type(*dtypes, *numbers)
    except TypeError:
        raise Error(f"given {', '.join(map(str, dtypes))}, which have no common dtype") from None
    return [cast(graph, x, common) for x in prepared]
