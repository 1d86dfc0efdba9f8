"""The tensors of a graph, with NumPy's operator syntax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from .._arrays import DType
from .._native import Error

if TYPE_CHECKING:
    from .graph import Graph


def _op(name: str) -> Callable[..., Value]:
    # The operators are written in terms of Value, so they are looked up on use.
    from .. import ops

    function: Callable[..., Value] = getattr(ops, name)
    return function


def _method(name: str) -> Callable[..., Value]:
    def method(self: Value, *args: Any, **kwargs: Any) -> Value:
        return _op(name)(self, *args, **kwargs)

    method.__doc__ = f"See `ops.{name}`."
    return method


def _reflected(name: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: _op(name)(other, self)


def _augmented(name: str) -> Callable[[Value, Any], Value]:
    """`x += y` updates a variable in place, as it would an array. Other values never change."""

    def method(self: Value, other: Any) -> Value:
        result = _op(name)(self, other)
        if not self.graph._core.is_variable(self._index):
            return result
        narrows = result.dtype != self.dtype and np.can_cast(result.dtype, self.dtype, "same_kind")
        return _op("assign")(self, result.astype(self.dtype) if narrows else result)

    return method


class Value:
    """A tensor in a graph. It has a type, and no contents until the graph runs."""

    __slots__ = ("_index", "_node", "graph")

    # Makes `array + value` call our __radd__ and not loop over the array.
    __array_ufunc__ = None

    def __init__(self, graph: Graph, index: int, node: int | None = None) -> None:
        self.graph = graph
        self._index = index
        self._node = node

    @property
    def dtype(self) -> DType:
        return self.graph._core.dtype(self._index)

    @property
    def shape(self) -> tuple[int | str | None, ...]:
        """Each axis's length, its dimension's name, or None if only setup can tell."""
        return self.graph._core.shape(self._index)

    @property
    def format(self) -> str:
        """How it is stored. An operator that needs another format gets a converted copy."""
        return self.graph._core.format(self._index)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Value:
        return _op("transpose")(self)

    def astype(self, dtype: DTypeLike) -> Value:
        return _op("astype")(self, dtype)

    def reshape(self, *shape: int | str | Sequence[int | str]) -> Value:
        return _op("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: int | Sequence[int]) -> Value:
        return _op("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    sum, mean, max, min = _method("sum"), _method("mean"), _method("max"), _method("min")
    argmax, argmin, squeeze = _method("argmax"), _method("argmin"), _method("squeeze")

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _method("power"), _reflected("power")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __and__, __rand__ = _method("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _method("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _method("bitwise_xor"), _reflected("bitwise_xor")
    __iadd__, __isub__ = _augmented("add"), _augmented("subtract")
    __imul__, __itruediv__ = _augmented("multiply"), _augmented("divide")
    __ifloordiv__, __imod__ = _augmented("floor_divide"), _augmented("remainder")
    __ipow__, __imatmul__ = _augmented("power"), _augmented("matmul")
    __iand__, __ior__ = _augmented("bitwise_and"), _augmented("bitwise_or")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __neg__, __abs__, __invert__ = _method("negative"), _method("absolute"), _method("invert")
    __getitem__ = _method("getitem")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return _op("equal")(self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return _op("not_equal")(self, other)

    def _no_contents(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self!r} has no contents until its graph runs; make it an output")

    __bool__ = __iter__ = __array__ = _no_contents

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise Error("only variables change, through ops.assign and ops.index_copy")

    def __repr__(self) -> str:
        dims = ", ".join("?" if dim is None else str(dim) for dim in self.shape)
        return f"<Value {self.dtype}[{dims}] of {self.graph.name!r}>"
