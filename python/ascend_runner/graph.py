"""Building graphs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native
from ._arrays import as_dtype, to_json
from ._native import Error
from .value import Value

_PACKAGE = Path(__file__).parent
# The models are users of the graph, so their own lines are the ones to record.
_PLUMBING = tuple(str(_PACKAGE / name) for name in ("graph.py", "value.py", f"ops{os.sep}"))


def caller() -> tuple[str, int]:
    """The file and line that called into the graph-building API."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return frame.f_code.co_filename.encode(errors="replace").decode(), frame.f_lineno


@contextmanager
def _naming(kind: str, name: str) -> Iterator[None]:
    if not isinstance(name, str) or not name.isprintable():
        raise Error(f"{kind}: given the name {name!r}, expected a str of printable characters")
    try:
        yield
    except Error as error:
        raise type(error)(f"{kind} {name!r}: {error}") from None


def _shape_json(shape: Sequence[int | str] | int) -> str:
    return to_json([shape] if isinstance(shape, int | str | np.integer) else shape)


class Graph:
    """Operators in program order, between named inputs and outputs.

    Types and shapes are checked as each operator is added, as far as they are known.
    """

    def __init__(self, name: str = "GraphOperation") -> None:
        with _naming("graph", name):
            self._core = _native.Graph(name)
        self.name = name
        self._stream = 0

    def input(self, name: str, shape: Sequence[int | str] | int, dtype: DTypeLike) -> Value:
        """Declare an input. A named dimension is dynamic, and is equal wherever it appears."""
        with _naming("input", name):
            return Value(self, self._core.add_input(name, as_dtype(dtype), _shape_json(shape)))

    def constant(self, name: str, value: ArrayLike) -> Value:
        """Add a weight. It is copied, so later changes to `value` have no effect."""
        with _naming("constant", name):
            return Value(self, self._core.add_constant(name, value))

    def variable(
        self, name: str, value: ArrayLike, shape: Sequence[int | str] | None = None
    ) -> Value:
        """Add state that lasts between runs. Each runner starts with its own copy of `value`.

        `shape` may name dimensions, so that `Runner.set_variable` can change their lengths.
        """
        with _naming("variable", name):
            declared = None if shape is None else _shape_json(shape)
            return Value(self, self._core.add_variable(name, value, declared))

    def output(self, name: str, value: Value) -> None:
        """Declare an output. For a variable, that is its contents at this point."""
        with _naming("output", name):
            self._core.add_output(name, self._index_of(value), self._stream, caller())

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Group the operators made inside. Scopes nest in names, errors and dumps."""
        with _naming("scope", name):
            self._core.enter_scope(name)
        try:
            yield
        finally:
            self._core.leave_scope()

    @contextmanager
    def stream(self, index: int) -> Iterator[None]:
        """Put the operators made inside on a stream. The planner adds the waits that they need."""
        if not isinstance(index, int | np.integer) or not 0 <= index < _native.MAX_STREAMS:
            raise Error(f"stream: given {index!r}, expected 0 to {_native.MAX_STREAMS - 1}")
        outer, self._stream = self._stream, int(index)
        try:
            yield
        finally:
            self._stream = outer

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}>"

    def _index_of(self, value: Value) -> int:
        if not isinstance(value, Value):
            raise Error(f"given a {type(value).__name__}, expected a value of {self!r}")
        if value.graph is not self:
            raise Error(f"given a value of another graph, {value.graph!r}, expected {self!r}")
        return value._index

    def _literal(self, value: ArrayLike) -> Value:
        return Value(self, self._core.add_constant(None, value))

    def _apply(self, op: str, inputs: Sequence[Value], **params: Any) -> list[Value]:
        indices = [self._index_of(value) for value in inputs]
        described = to_json({"op": op, **params})
        node, outputs = self._core.add_node(described, indices, self._stream, caller())
        return [Value(self, index, node) for index in outputs]
