"""Converters of the random operators. Their numbers are NumPy's, and not ONNX Runtime's."""

import numpy as np
from onnx import TensorProto

from ... import ops
from ..._graph.graph import Graph
from ..._graph.value import Value
from ...ops._late import Length
from .. import host
from ..values import Constant, as_type, lengths, widened
from .converters import converts, dtype_of


def _drawn(graph: Graph, distribution: str, shape: list[Length], seed: float | None) -> Value:
    blank = ops.broadcast_to(Constant(graph, np.array(False)), shape)
    drawn: Value = host.random(distribution, seed)(blank)
    return drawn


def _like(x: Value, dtype: int | None, y: Value) -> Value:
    return as_type(y, x.dtype if dtype is None else dtype_of(dtype))


@converts("RandomNormal")
def _normal(
    *,
    shape: list[Length],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
    graph: Graph,
) -> Value:
    return as_type(_drawn(graph, "Normal", shape, seed) * scale + mean, dtype_of(dtype))


@converts("RandomUniform")
def _uniform(
    *,
    shape: list[Length],
    dtype: int = TensorProto.FLOAT,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
    graph: Graph,
) -> Value:
    return as_type(_drawn(graph, "Uniform", shape, seed) * (high - low) + low, dtype_of(dtype))


@converts("RandomNormalLike")
def _normal_like(
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
    graph: Graph,
) -> Value:
    return _like(x, dtype, _drawn(graph, "Normal", lengths(x), seed) * scale + mean)


@converts("RandomUniformLike")
def _uniform_like(
    x: Value,
    *,
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
    graph: Graph,
) -> Value:
    return _like(x, dtype, _drawn(graph, "Uniform", lengths(x), seed) * (high - low) + low)


@converts("Bernoulli")
def _bernoulli(
    x: Value, *, dtype: int | None = None, seed: float | None = None, graph: Graph
) -> Value:
    return _like(x, dtype, _drawn(graph, "Uniform", lengths(x), seed) < x)


@converts("Multinomial")
def _multinomial(
    logits: Value,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
    graph: Graph,
) -> Value:
    totals = ops.cumsum(ops.softmax(widened(logits)), 1)[:, None]
    drawn = _drawn(graph, "Uniform", [*lengths(logits, [0]), sample_size, 1], seed)
    return as_type(ops.sum(totals <= drawn * totals[..., -1:], 2), dtype_of(dtype))


@converts("Dropout")
def _dropout(
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
    ratio: float = 0.5,
    outputs: int,
    opset: int,
    graph: Graph,
) -> list[Value]:
    if training is not None and not (isinstance(training, Constant) and not training.array):
        dropped = ops.where(training, np.float32(ratio) if rate is None else widened(rate), 0)
        kept = _drawn(graph, "Uniform", lengths(x), seed) >= dropped
        return [as_type(x * kept / (1 - dropped), x.dtype), kept][:outputs]
    if outputs == 1:
        return [x]
    return [
        x,
        ops.broadcast_to(
            Constant(graph, np.ones((), bool if opset >= 10 else x.dtype)), lengths(x)
        ),
    ]
