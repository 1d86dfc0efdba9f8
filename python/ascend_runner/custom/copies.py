"""Copies between the host and a device, and within either."""

from typing import Any

from .. import _native
from .._graph.value import Value
from .._native import Error
from ..ops._operands import as_value, graph_of, operator


@operator
def copy(source: Any, into: Any = None) -> Any:
    """Copy all of `source` to the front of `into`, which may be larger. Returns the target.

    Given arrays or `Tensor`s, it copies at once. Given values it adds a node, whose target is a
    variable or, by default, a new value on the device. A variable made with `host=True` is the
    host's end of such a copy.
    """
    if not isinstance(source, Value) and not isinstance(into, Value):
        if into is None:
            raise Error("given no target; ar.tensor and Tensor.numpy make new copies")
        _native.copy(source, into)
        return into
    if into is not None and not isinstance(into, Value):
        raise Error(f"given a {type(into).__name__} as into, expected a variable of the graph")
    graph = graph_of(source, into)
    source = as_value(graph, source, None if into is None else into.dtype)
    ends = [
        "Host" if end is not None and graph._core.is_on_host(graph._index_of(end)) else "Device"
        for end in (source, into)
    ]
    inputs = [source] if into is None else [into, source]
    return graph._apply(
        "Memcpy", inputs, direction="To".join(ends), into_variable=into is not None
    )[0]
