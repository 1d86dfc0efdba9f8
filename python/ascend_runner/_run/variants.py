"""Running an imported model that is not one graph for all inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .. import _native
from .._graph.graph import Graph, Variants
from .._native import Error, Plan

_KEPT_VARIANTS = 16


class VariantCalls(_native.Runner):
    """Hands a call that its own graph cannot take to a runner of one that can."""

    _variants: Variants
    _new_runner: Callable[[Graph], _native.Runner]
    _runners: dict[Hashable, _native.Runner]

    def __call__(self, inputs: Any = None, /, **named: Any) -> Any:
        return self._by_variant(_native.Runner.__call__, inputs, named)

    def setup(self, inputs: Any = None, /, **named: Any) -> Plan:
        plan: Plan = self._by_variant(_native.Runner.setup, inputs, named)
        return plan

    def _by_variant(self, method: Callable[..., Any], inputs: Any, named: dict[str, Any]) -> Any:
        refusal = None
        if not self._variants.is_open:
            try:
                return method(self, inputs, **named)
            except Error as error:
                refusal = error
        given = {**inputs, **named} if isinstance(inputs, Mapping) else named
        is_setup = method is _native.Runner.setup
        if refusal is None:
            return method(self._runner_for(given, is_setup), inputs, **named)
        try:
            if self._variants.key_for(given, is_setup) is not None:
                return method(self._runner_for(given, is_setup), inputs, **named)
        except Error as error:
            raise type(error)(f"{refusal}. Built for these inputs: {error}") from None
        raise refusal

    def _runner_for(self, given: Mapping[str, Any], is_setup: bool) -> _native.Runner:
        key = self._variants.key_for(given, is_setup)
        if (runner := self._runners.pop(key, None)) is None:
            if (graph := self._variants.graph_for(given, is_setup)) is None:
                return self._runner_for(given, is_setup)
            runner = self._new_runner(graph)
        for oldest in [*self._runners][: 1 - _KEPT_VARIANTS]:
            self._runners.pop(oldest, None)
        self._runners[key] = runner
        return runner

    def _nodes(self) -> Any:
        """Those of the latest call."""
        latest = [*self._runners.values()][-1:] if self._variants.is_open else []
        return _native.Runner._nodes(*latest or [self])
