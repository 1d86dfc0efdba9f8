"""Converters of `If`, `Loop` and `Scan`.

A branch that is known is added to the graph, and a loop whose course is known is unrolled, so both
run on the device. What depends on data runs from the host.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import GraphProto

from ... import ops
from ..._arrays import Array
from ..._graph.value import Value
from ..._native import Error, UnsupportedError
from ..values import Constant, NotKnown, along, lengths
from .converters import converts
from .subgraphs import Subgraph, on_host

if TYPE_CHECKING:
    from .walk import Scope

# A loop goes on from the host once the graph has this many ONNX nodes.
_UNROLLED_NODES = 1 << 15
_MAX_ITERATIONS = 1 << 20
_FOREVER = np.iinfo(np.int64).max

Step = Callable[["Scope", list[Any], str], list[Any]]
"""From the iteration's number, condition and state, to the last two and what is collected."""


@converts("If")
def _if(condition: Value, *, then_branch: GraphProto, else_branch: GraphProto, scope: Scope) -> Any:
    if isinstance(condition, Constant):
        return scope.add(then_branch if condition.array.item() else else_branch, [])
    scope.check(NotKnown("a condition that is not known", condition, most=1))
    outer = scope.captured(then_branch, else_branch)
    taken, other = (
        Subgraph(scope, name, outer, [], lambda own, _, body=body: own.add(body, []))  # type: ignore[misc]
        for name, body in (("Then", then_branch), ("Else", else_branch))
    )
    if taken.kinds != other.kinds:
        raise UnsupportedError("branches that differ in rank or type, chosen by the model's data")

    def run(condition: Array, *arrays: Array) -> list[Array]:
        return (taken if condition.item() else other)(*arrays)

    return on_host("If", run, [condition, *taken.captured], taken.kinds)


def _rest_on_host(
    scope: Scope,
    outer: dict[str, Any],
    step: Step,
    ends: list[Value],
    state: list[Any],
    stacks: list[Value],
) -> list[Value]:
    """`ends` are the next iteration's number and the count. `state` starts with the condition."""
    first, count = ends
    body = Subgraph(scope, "Body", outer, [first, *state], lambda own, xs: step(own, xs, ""))
    if body.kinds[1 : len(state)] != [(x.dtype, x.ndim) for x in state[1:]]:
        raise UnsupportedError("a state that changes rank or type, in a loop that depends on data")
    collected = [(dtype, rank + 1) for dtype, rank in body.kinds[len(state) :]]

    def run(start: Array, stop: Array, *arrays: Array) -> list[Array]:
        now, rest = list(arrays[: len(state)]), arrays[len(state) :]
        parts = [[x] for x in rest[: len(stacks)]] or [[] for _ in collected]
        for at in range(start.item(), stop.item()):
            if not now[0].item():
                break
            if at == _MAX_ITERATIONS:
                raise Error(f"the loop has not ended after {at:,} iterations, which is the limit")
            results = body(np.array(at, "int64"), *now, *rest[len(stacks) :])
            now = [results[0].reshape(()), *results[1 : len(state)]]
            for own, x in zip(parts, results[len(state) :], strict=True):
                own.append(x[None])
        empty = [np.zeros([0] * rank, dtype) for dtype, rank in collected]
        return now[1:] + [np.concatenate(x) if x else y for x, y in zip(parts, empty, strict=True)]

    inputs = [first, count, *state, *stacks, *body.captured]
    return on_host("Loop", run, inputs, body.kinds[1 : len(state)] + collected)


def _scalar(x: Value) -> Value:
    return Constant(x.graph, x.array.reshape(())) if isinstance(x, Constant) else x.reshape(())


def _iterate(
    scope: Scope, outer: dict[str, Any], step: Step, count: Value, state: list[Any]
) -> list[Any]:
    """The last state without its condition, and then what was collected."""
    graph, at, rows = scope.walk.graph, 0, list[list[Value]]()

    def stacked() -> list[Value]:
        return [ops.stack(list(column)) for column in zip(*rows, strict=True)]

    while True:
        number, condition = Constant(graph, np.array(at, "int64")), state[0]
        state[0] = _scalar(condition)
        if not isinstance(count, Constant) or not isinstance(state[0], Constant):
            scope.check(NotKnown("a loop whose course is not known", count, condition, most=1))
            break
        is_over = at >= count.array.item() or not state[0].array.item()
        if is_over and at:
            return state[1:] + stacked()
        # With no iteration, only a graph of the body tells the types of what it would collect.
        if is_over or scope.walk.node_count >= _UNROLLED_NODES:
            break
        results = step(scope, [number, *state], f"Iteration{at}")
        state, at = results[: len(state)], at + 1
        rows.append(results[len(state) :])
        scope.walk.node_count += 1
    return _rest_on_host(scope, outer, step, [number, count], state, stacked())


@converts("Loop")
def _loop(
    count: Value | None = None,
    condition: Value | None = None,
    *state: Any,
    body: GraphProto,
    scope: Scope,
) -> Any:
    graph = scope.walk.graph

    def step(own: Scope, inputs: list[Any], name: str) -> list[Any]:
        return own.add(body, inputs, name)

    count = Constant(graph, np.array(_FOREVER)) if count is None else count
    condition = Constant(graph, np.array(True)) if condition is None else condition
    return _iterate(scope, scope.captured(body), step, count, [condition, *state])


@converts("Scan")
def _scan(
    *inputs: Value,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
    scope: Scope,
) -> Any:
    if opset < 9:
        raise UnsupportedError(f"opset {opset}, in which it has a batch axis")
    graph, kept, backwards = scope.walk.graph, len(inputs) - num_scan_inputs, slice(None, None, -1)
    # Under names that no model has, so that a graph on the host captures them too.
    scanned = {}
    for at, x in enumerate(inputs[kept:]):
        axis = range(x.ndim)[dict(enumerate(scan_input_axes)).get(at, 0)]
        x = ops.transpose(x, [axis, *(n for n in range(x.ndim) if n != axis)]) if axis else x
        scanned[f"\0{at}"] = (
            along(x, 0, backwards) if any(scan_input_directions[at : at + 1]) else x
        )
    (count,) = lengths(next(iter(scanned.values())), [0])
    if isinstance(count, Value):
        scope.check(NotKnown("a length that is not known"))

    def step(own: Scope, given: list[Any], name: str) -> list[Any]:
        at, condition, *state = given
        tensors: list[Any] = [own.values[key] for key in scanned]
        items = [
            x[at.array.item()] if isinstance(at, Constant) else ops.take(x, at, 0) for x in tensors
        ]
        return [condition, *own.add(body, [*state, *items], name)]

    scope = replace(scope, values=ChainMap(dict[str, Any](scanned), scope.values))
    count = count if isinstance(count, Value) else Constant(graph, np.array(count, "int64"))
    state = [Constant(graph, np.array(True)), *inputs[:kept]]
    results = _iterate(scope, scope.captured(body) | scanned, step, count, state)
    for at, y in enumerate(results[kept:]):
        y = along(y, 0, backwards) if any(scan_output_directions[at : at + 1]) else y
        axis = range(y.ndim)[dict(enumerate(scan_output_axes)).get(at, 0)]
        order = [*range(1, axis + 1), 0, *range(axis + 1, y.ndim)]
        results[kept + at] = ops.transpose(y, order) if axis else y
    return results
