"""Converters of the fused operators that ONNX Runtime's own tools write, but for attention."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import ops
from ..._graph.value import Value
from ..._native import UnsupportedError
from ...ops.selection import positions
from ...ops.shapes import length_of
from .arithmetic import gemm
from .converters import CONVERTERS, converts, first, with_attributes_of
from .norms import layer_norm, rms_norm
from .vision import conv

Maybe = Value | None


def _plus(x: Value, *terms: Maybe) -> Value:
    return sum((term for term in terms if term is not None), x)


def _with_sum(y: Value, total: Value, outputs: int) -> list[Any]:
    """The statistics between the two are for training alone."""
    if outputs in (2, 3):
        raise UnsupportedError("the mean or the deviation as an output")
    return [y, y, y, total][:outputs]


@converts("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Maybe = None,
    bias: Maybe = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> Any:
    total = _plus(x, bias, skip)
    return _with_sum(layer_norm(total, gamma, beta, epsilon=epsilon, outputs=1)[0], total, outputs)


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Maybe = None, *, epsilon: float = 1e-12, outputs: int
) -> Any:
    total = _plus(x, bias, skip)
    return _with_sum(rms_norm(total, gamma, epsilon=epsilon), total, outputs)


@converts("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(
    *inputs: Any, epsilon: float = 1e-12, mask_index_type: int = 1, outputs: int
) -> Any:
    ids, kinds, words, places, segments, gamma, beta, mask, at = first(9, inputs)
    at = positions(ids.graph, length_of(ids, 1)) if at is None else at
    total = ops.take(words, ids, 0) + ops.take(places, at, 0)
    total = total if kinds is None else total + ops.take(segments, kinds, 0)
    counts = ops.sum(ids != ids if mask is None else mask == 1, 1).astype("int32")
    return [ops.layer_norm(total, gamma, beta, epsilon), counts, total][:outputs]


def _activated(x: Value, name: str, numbers: Sequence[float]) -> Value:
    keys = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}
    if name not in ("Relu", "Sigmoid", "Tanh", *keys):
        raise UnsupportedError(f"the activation {name}")
    y: Value = CONVERTERS[name](x, **dict(zip(keys.get(name, ()), numbers, strict=False)))
    return y


@converts("com.microsoft.FusedConv")
@with_attributes_of(conv)
def _fused_conv(
    x: Value,
    weight: Value,
    bias: Maybe = None,
    added: Maybe = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **rest: Any,
) -> Value:
    y = _plus(conv(x, weight, bias, **rest), added)
    return _activated(y, activation, activation_params) if activation else y


@converts("com.microsoft.FusedGemm")
@with_attributes_of(gemm)
def _fused_gemm(
    *inputs: Any,
    activation: str,
    activation_alpha: float = 0,
    activation_beta: float = 0,
    **rest: Any,
) -> Value:
    return _activated(gemm(*inputs, **rest), activation, [activation_alpha, activation_beta])


@converts("com.microsoft.FusedMatMul")
def _fused_product(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, moves_first: int, swaps: int) -> Value:
        x = ops.transpose(x, [*range(1, x.ndim - 1), 0, x.ndim - 1]) if moves_first else x
        return ops.swapaxes(x, -1, -2) if swaps and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "Gelu": lambda x: ops.gelu(x),
    "BiasGelu": lambda x, bias: ops.gelu(x + bias),
    "FastGelu": lambda x, bias=None: ops.gelu(_plus(x, bias), "tanh"),
    "QuickGelu": lambda x, *, alpha=1.702: x * ops.sigmoid(x if alpha == 1 else x * alpha),
}
CONVERTERS.update({f"com.microsoft.{name}": function for name, function in _ACTIVATIONS.items()})
