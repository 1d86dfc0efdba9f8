"""Lengths that are not known while a graph is built, in a form that `infer` can compute with."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any


class Guesses:
    """Whether `infer` has branched on an unknown length. If so, its lengths are not trusted."""

    made = False


def _derived(self: Unknown, *_: object) -> Unknown:
    return Unknown(None, self.guesses, is_derived=True)


def _compared(compare: Callable[[int, int], bool]) -> Callable[[Unknown, object], bool]:
    """Answers so that the usual checks pass. Setup makes them again with the real lengths."""

    def method(self: Unknown, other: object) -> bool:
        if isinstance(other, Unknown) and self.name is not None and self.name == other.name:
            return compare(0, 0)
        self.guesses.made = True
        is_zero = isinstance(other, int) and other == 0
        return compare(int(is_zero and not self.is_derived), 0)

    return method


class Unknown:
    """A dynamic length. Arithmetic on it gives another."""

    def __init__(self, name: str | None, guesses: Guesses, is_derived: bool = False) -> None:
        self.name = name
        self.guesses = guesses
        self.is_derived = is_derived

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _derived
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _derived
    __pow__ = __rpow__ = __lshift__ = __rshift__ = __and__ = __or__ = _derived
    __ceil__ = __floor__ = __round__ = _derived
    __lt__, __le__ = _compared(operator.lt), _compared(operator.le)
    __gt__, __ge__ = _compared(operator.gt), _compared(operator.ge)
    __eq__: Any = _compared(operator.eq)
    __hash__ = object.__hash__

    def __divmod__(self, other: object) -> tuple[Unknown, Unknown]:
        return _derived(self), _derived(self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.guesses.made = True
        return 1

    def __repr__(self) -> str:
        return self.name or "?"
