"""Matrix products."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array, as_dtype, is_float
from ..binfile import StoredTensor
from ..value import Value
from .engine import FLOAT32, FLOAT64
from .recorded import Expected, Outputs, Recorded, Unchecked, size


def _multiply(x: Value, weight: Value, bias: Value | None, transposed: bool) -> Value:
    is_fused = transposed and bias is not None and bias.ndim == 1 and bias.dtype == x.dtype
    product = ops.linear(x, weight, bias if is_fused else None) if transposed else x @ weight
    return product if bias is None or is_fused else product + bias


def _lengths(matrix: Array, axis: int) -> Any:
    """The Euclidean length of each row or column."""
    rows = matrix if axis == -1 else matrix.swapaxes(-1, -2)
    return np.sqrt(np.einsum("...k,...k", rows, rows), dtype=FLOAT64)


def _product(
    op: Recorded, x: Array, stored: StoredTensor, bias: Array | None, transposed: bool
) -> Expected:
    # Products of half types are exact in float32.
    wide, depth = FLOAT32 if x.dtype.itemsize == 2 else FLOAT64, x.shape[-1]

    def prepared() -> tuple[Array, Array | None]:
        shape = None
        if stored.logical_shape is None:
            # Without an output to tell, the padding stays.
            padded = stored.shape[-2] if transposed else stored.shape[-3] * stored.shape[-1]
            columns = op.outputs[0].shape[-1] if op.outputs else padded
            shape = (*stored.shape[:1], *((columns, depth) if transposed else (depth, columns)))
        weight = op.read(stored, shape)
        weight = weight[0] if shape and weight.shape[:-2] == (1,) else weight
        if not op.run.is_reference or not is_float(weight.dtype):
            return weight, None
        weight = op.run(ops.astype, weight, wide=None, dtype=wide)
        return weight, _lengths(weight, -1 if transposed else -2)

    identity = op.identity(stored)
    weight, lengths = op.run.kept("weight", identity and (identity, wide, transposed), prepared)
    result = op.run(_multiply, x, weight, bias, wide=wide, transposed=transposed)
    if lengths is None:
        return Expected(result)

    rounding = op.fine if op.outputs and op.outputs[0].dtype == "float32" else op.eps / 2

    def slack() -> Array:
        # By Cauchy and Schwarz, the terms' sizes come to no more than this.
        terms = _lengths(x.astype(FLOAT64), -1)[..., None] * lengths[..., None, :]
        summed: Array = op.summing(depth, terms, size(result))
        # The product may be rounded before the bias is added.
        return summed if bias is None else summed + rounding * (size(result) + size(bias))

    return Expected(result, 1, slack)


def linear(op: Recorded) -> Outputs:
    op.require(outDataType=-1, quantMode=0)
    accumulates, kind = op.param("enAccum", False), op.param("matmulType", 0)
    ports = op.ports("input", "weight", (accumulates or op.param("hasBias", True)) and "bias")
    if kind not in (0, 1):
        op.require(matmulType=0)
    x, bias = op.read(ports["input"]), op.read(ports["bias"]) if "bias" in ports else None
    if op.param("transposeA", False):
        x = x.swapaxes(-1, -2)
    if bias is not None and not accumulates and bias.ndim == 2:
        bias = bias[0] if len(bias) == 1 else bias[:, None]
    transposed = op.param("transposeB", True)
    if kind == 0:
        return [_product(op, x, ports["weight"], bias, transposed)]
    by_batch = _product(op, x.swapaxes(0, 1), ports["weight"], bias, transposed)
    return [Expected(by_batch.value.swapaxes(0, 1), 1, lambda: by_batch.slack().swapaxes(0, 1))]


def matmul(op: Recorded) -> Iterator[Outputs]:
    """GE's, whose file does not say what is transposed, though the shapes often do."""
    ports = op.ports("x1", "x2", len(op.inputs) > 2 and "bias")
    shapes = [tensor.logical_shape for tensor in (ports["x1"], ports["x2"], op.output())]
    left, right, result = (tuple(shape or ())[-2:] for shape in shapes)
    if not is_float(as_dtype(ports["x1"].dtype)) or min(map(len, (left, right, result))) < 2:
        raise Unchecked("it is quantised, or its matrices' shapes are not recorded")
    # A single row or column has the same bytes either way.
    readings = [
        (a, b)
        for a, b in itertools.product(
            [1, -1][: 2 - (left == (1, 1))], [1, -1][: 2 - (right == (1, 1))]
        )
        if left[::a][1] == right[::b][0] and (left[::a][0], right[::b][1]) == result
    ]
    if len(readings) != 1:
        op.ambiguity = "neither the file nor the shapes say what is transposed"
    x, bias = op.read(ports["x1"]), op.read(ports["bias"]) if "bias" in ports else None
    for a, b in readings:
        yield [_product(op, x if a == 1 else x.swapaxes(-1, -2), ports["x2"], bias, b == -1)]
