"""Subgraphs that the host runs, as graphs of their own on the CPU, when the data says so."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import ops
from ..._arrays import Array, DType
from ..._graph.value import Value
from ..._native import UnsupportedError, run_nested
from ..._run.runner import Runner
from ...custom.specs import TensorSpec
from ..host import HostFunction
from ..values import Constant
from .converters import type_of, typed

if TYPE_CHECKING:
    from .walk import Scope

Kind = tuple[DType, int]
"""A dtype and a rank."""


def _tensors(values: Sequence[Any]) -> Sequence[Value]:
    if not all(isinstance(x, Value) for x in values):
        raise UnsupportedError("a sequence, in a branch or loop that depends on data")
    return values


class Subgraph:
    """It takes arrays for `inputs`, whose lengths may change, and then for `captured`."""

    def __init__(
        self,
        around: Scope,
        name: str,
        outer: dict[str, Any],
        inputs: Sequence[Value],
        build: Callable[[Scope, list[Value]], list[Any]],
    ) -> None:
        scope = around.apart(name)
        graph = scope.walk.graph

        def declared(x: Value, keeps_lengths: bool) -> Value:
            port = str(len(graph.inputs))
            dims = [
                dim if keeps_lengths and isinstance(dim, int) else f"{port}[{axis}]"
                for axis, dim in enumerate(x.shape)
            ]
            return graph.input(port, dims, x.dtype)

        own = [declared(x, keeps_lengths=False) for x in _tensors(inputs)]
        self.captured = [x for x in _tensors([*outer.values()]) if not isinstance(x, Constant)]
        for key, x in outer.items():
            inner = (
                Constant(graph, x.array, x.name) if isinstance(x, Constant) else declared(x, True)
            )
            scope.values[key] = typed(inner, type_of(x))
        results = _tensors(build(scope, own))
        for at, y in enumerate(results):
            graph.output(str(at), y)
        self.kinds: list[Kind] = [(y.dtype, y.ndim) for y in results]
        self._graph, self._idle = graph, list[Runner]()

    def __call__(self, *arrays: Array) -> list[Any]:
        # Runs that shared a runner's workspace could wait for each other for ever.
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = Runner(self._graph)
        results = run_nested(runner, {str(at): x for at, x in enumerate(arrays)})
        self._idle.append(runner)
        return list(results.values())


def on_host(
    name: str, run: Callable[..., list[Array]], inputs: list[Value], kinds: list[Kind]
) -> list[Value]:
    """Two operators: one runs it and tells the results' shapes, and the other delivers them."""
    tickets, held = itertools.count(), dict[int, list[Array]]()

    def run_on_copies(views: Sequence[Array]) -> list[Array]:
        """The views are memory of the run around it."""
        return run(*map(np.array, views))

    def shapes(*arrays: Array) -> list[Any]:
        # Those of a run that failed in between are not kept for long.
        held.pop((ticket := next(tickets)) - 16, None)
        results = held[ticket] = run_on_copies(arrays)
        return [ticket, *(y.shape for y in results)]

    def deliver(ticket: Array, *arrays: Array) -> Any:
        results = held.pop(ticket.item(), None) or run_on_copies(arrays[len(kinds) :])
        return results if len(kinds) > 1 else results[0]

    def specs(_: TensorSpec, *given: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.shape, dtype) for x, (dtype, _) in zip(given, kinds, strict=False)]

    measures = [TensorSpec((), "int64"), *(TensorSpec((rank,), "int64") for _, rank in kinds)]
    ticket, *found = HostFunction(name, shapes, lambda *_: measures)(*inputs)
    blank = Constant(ticket.graph, np.array(False))
    blanks = [ops.broadcast_to(blank, shape) if shape.shape[0] else blank for shape in found]
    results = HostFunction(f"{name}Results", deliver, specs)(ticket, *blanks, *inputs)
    return list(results) if len(kinds) > 1 else [results]
