"""Running graphs."""

from __future__ import annotations

import atexit
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Self, cast

from .. import _native
from .._arrays import to_json
from .._dumps import config as dump_config
from .._graph.graph import Graph
from .._graph.value import Value
from .._native import Error, Tensor
from .variants import VariantCalls

atexit.register(_native.drain)


@dataclass(frozen=True)
class Node:
    """An operator of a runner's graph, named as ATB would name it."""

    name: str
    """Such as `LinearOperation_0_1_2`."""
    id: tuple[int, ...]
    """The runner's number, then the position within each scope."""
    path: str
    """Its folder in a dump, such as `0_Block/1_Mlp/2_LinearOperation`."""
    source: str
    """The file and line that made it."""
    stream: int
    params: dict[str, Any] = field(hash=False)


@dataclass(frozen=True)
class Stats:
    """A runner's totals since it was made. Times are the host's, in seconds."""

    setups: int
    setup_seconds: float
    cache_hits: int
    cache_misses: int
    cache_evictions: int
    cached_plans: int
    executes: int
    execute_seconds: float
    """Inside launches. That includes the run itself when the calling thread computes it."""
    syncs: int
    sync_seconds: float
    """Blocked, waiting for runs to end."""


def _operators(graph: Graph) -> list[object] | None:
    return [*graph._operators.values()] or None


class Runner(_native.Runner):
    """A graph on a device, with its weights, its variables and a cache of plans.

    `runner(x=array)` plans if need be, runs, and returns the outputs by name: NumPy arrays, or
    device tensors if any input was one. Threads may share a runner. Operators that are added to
    the graph afterwards are not part of it.

    With `optimize` off, the graph runs as it was written. `max_changes` stops the optimiser after
    that many changes, to find a wrong one by bisection.

    With `reuse_memory` off, every intermediate has memory of its own. `cache_size` bounds the
    number of plans kept. `sync_each_node` is for debugging: nodes run one at a time in program
    order, and even `submit` raises at the one that fails. `capture` and `reuse_executors` let
    an NPU replay recorded launches and keep aclnn executors; they never change results.
    `check` tries every node for memory faults before it runs, which is slow.
    """

    _graph: _native.Graph

    def __new__(
        cls,
        graph: Graph,
        device: str = "cpu",
        *,
        optimize: bool = True,
        max_changes: int | None = None,
        reuse_memory: bool = True,
        cache_size: int = 64,
        sync_each_node: bool = False,
        check: bool = False,
        capture: bool = True,
        reuse_executors: bool = True,
        _internal: bool = False,
    ) -> Self:
        if not isinstance(graph, Graph):
            raise Error(f"given a {type(graph).__name__}, expected a Graph")
        if max_changes is not None and not (isinstance(max_changes, int) and max_changes >= 0):
            raise Error(f"max_changes: given {max_changes!r}, expected an integer of at least 0")
        changes = max_changes and min(max_changes, sys.maxsize) if optimize else 0
        options = (bool(reuse_memory), cache_size, bool(sync_each_node), bool(check))
        shortcuts = (bool(capture), bool(reuse_executors))
        if graph._variants is not None and cls is Runner:
            cls = _VariantRunner  # type: ignore[assignment]
        settings = (device, *options, *shortcuts, _internal, changes)
        self: Any = super().__new__(cls, graph._core, _operators(graph), *settings)
        if graph._variants is not None:
            self._variants, self._runners = graph._variants, {}
            self._new_runner = lambda x: _native.Runner.__new__(
                Runner, x._core, _operators(x), *settings
            )
        dump_config.follow()
        self._graph = graph._core
        return cast(Self, self)

    @property
    def nodes(self) -> list[Node]:
        """The operators as they were written, in program order. Views are not among them."""
        return [
            Node(name, tuple(map(int, ids.split("_"))), path, source, stream, json.loads(params))
            for name, ids, path, source, stream, params in filter(None, self._nodes())
        ]

    @property
    def variables(self) -> Mapping[str, Tensor]:
        """The live tensors that hold this runner's state."""
        return MappingProxyType(dict(self._variables()))

    @property
    def stats(self) -> Stats:
        (misses, hits, evictions, executes, syncs), cached_plans = self._stats()
        return Stats(
            setups=hits[0] + misses[0],
            setup_seconds=hits[1] + misses[1],
            cache_hits=hits[0],
            cache_misses=misses[0],
            cache_evictions=evictions[0],
            cached_plans=cached_plans,
            executes=executes[0],
            execute_seconds=executes[1],
            syncs=syncs[0],
            sync_seconds=syncs[1],
        )

    def set_params(self, node: Value | Node | str, /, **params: Any) -> None:
        """Change an operator's parameters. Later setups plan again; older plans stay as they are.

        `node` is a value that the operator made, or one of `nodes`, or its name or path.
        """
        self._set_params(self._find(node), to_json(params))

    def _find(self, node: Value | Node | str) -> int:
        if isinstance(node, Value):
            if node._node is None or node.graph._core is not self._graph:
                raise Error(
                    f"given {node!r}, expected the result of a single operator of {self.name}"
                )
            return node._node
        wanted = node.name if isinstance(node, Node) else node
        for index, facts in enumerate(self._nodes()):
            if facts and wanted in (facts[0], facts[2]):
                return index
        raise Error(f"{self.name} has no node {wanted!r}; runner.nodes lists them")

    def __repr__(self) -> str:
        return f"<Runner {self.name} on {self.device}>"


class _VariantRunner(VariantCalls, Runner):
    pass
