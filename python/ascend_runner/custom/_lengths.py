"""Lengths that are not known while a graph is built, in a form that `infer` can compute with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn


class NeedsLength(BaseException):
    """`infer` has asked what only a real length can answer. Its handlers must not catch this."""


def _derived(*_: object) -> Unknown:
    return Unknown(None)


def _refused(*_: object) -> NoReturn:
    raise NeedsLength


class Unknown:
    """A dynamic length. Arithmetic on it gives another."""

    def __init__(self, name: str | None) -> None:
        self.name = name

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _derived
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _derived
    __pow__ = __rpow__ = __lshift__ = __rshift__ = __ceil__ = __floor__ = __round__ = _derived
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = _refused
    __hash__: Any = _refused

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, Unknown) and self.name is not None and self.name == other.name
        return is_same or _refused()


def stand_ins(known: Iterable[int]) -> list[int]:
    """Lengths to try in place of the dynamic ones, until `infer` accepts one."""
    return list(dict.fromkeys([64, *known, *(1 << power for power in range(21)), *range(1, 64)]))
