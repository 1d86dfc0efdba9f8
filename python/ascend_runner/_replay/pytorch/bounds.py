"""How far rounding may take the result of a call that PyTorch recomputes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._arrays import Array, as_dtype, is_float
from ..._dumps.binfile import StoredTensor
from ..expected import NotCovered, Part, Reading, size, wide
from ..pointwise import activation_slack, logistic
from ..sampling import apart, each_float, numbered, sampled
from ..tiles import Box, tile_of
from .call import Call
from .functions import STABLE_BACKWARD, family_of
from .running import Function

_HF32_EPS = 2.0**-10
_NEAR_ONE: tuple[str, ...] = ("log", "log10", "log2", "sin", "cos", "tanh", "erf", "acos")
_NEAR_ONE += ("elu", "celu", "selu", "softplus", "mish", "logsigmoid")
"""These are approximated to an absolute error."""
_IN_OWN_DTYPE = ("index_add", "scatter_add", "cumsum", "einsum")
"""A kernel may round each partial result of these."""
_BIASES = {"addmm": (0, "input"), "baddbmm": (0, "input")}


def _exact(op: Call, _: str) -> Reading:
    function = Function(op, is_wide=False)
    return Reading.exactly(*function(function.arrays))


def _choice(op: Call, name: str) -> Reading:
    """Among equal values, any index is right."""
    function = Function(op, is_wide=False)
    results, x = function(function.arrays), function.arrays[0]
    parts = [Part.whole(result) for result in results]
    if len(results) == 1 and not name.startswith("arg"):
        return numbered(parts)
    if op.kwargs.get("sorted", name != "topk" or len(op.args) < 5 or op.args[4]) is False:
        raise NotCovered(f"{op.type} with sorted=False is not covered")
    given = op.args[1 + (name == "topk") :][:1]
    axis = op.kwargs.get("dim", given[0] if given else None if name in ("argmax", "argmin") else -1)
    x, axis = (x.reshape(-1), 0) if axis is None or not x.ndim else (x, axis % x.ndim)
    shape = (*x.shape[:axis], -1, *x.shape[axis + 1 :])

    def picks_the_same(actual: Array) -> Any:
        own = actual.reshape(shape)
        picks = [
            np.take_along_axis(x, at.reshape(shape).clip(0, x.shape[axis] - 1), axis)
            for at in (own, results[-1])
        ]
        are_distinct = np.diff(np.sort(own, axis), axis=axis).all(axis, keepdims=True)
        is_inside = (own >= 0) & (own < x.shape[axis])
        return ((picks[0] == picks[1]) & is_inside & are_distinct).reshape(actual.shape)

    return numbered([*parts[:-1], Part.whole(results[-1], also=picks_the_same)])


def _widened(arrays: Sequence[Array]) -> list[Array]:
    """With no float among them, PyTorch would compute in float32."""
    has_floats = any(is_float(x.dtype) for x in arrays)
    return each_float(arrays, wide) if has_floats else list(map(wide, arrays))


def _pointwise(op: Call, name: str) -> Reading:
    """What moving each operand by one rounding does."""
    function = Function(op, is_wide=True)
    if not function.arrays:
        (y,) = function([])
        return numbered([Part.whole(y, 1, lambda: op.eps * abs(y).max())])
    step = 4 * op.fine if family_of(name) == "elementary" else op.eps / 2

    def part(box: Box) -> Part:
        arrays = _widened([tile_of(x, box) for x in function.arrays])
        (y,) = function(arrays)

        def moved(at: int, by: float) -> Any:
            return apart(function([*arrays[:at], arrays[at] * (1 + by), *arrays[at + 1 :]])[0], y)

        def slack() -> Any:
            if name in ("gelu", "silu"):
                return activation_slack(op, name, arrays[0], y)
            if name == "sigmoid":
                return logistic(op, arrays[0], y, 1)
            floats = (at for at, x in enumerate(arrays) if is_float(x.dtype))
            total = sum(np.maximum(moved(at, step), moved(at, -step)) for at in floats)
            # A remainder may wrap round, and then move further.
            return total * (1 + name.endswith(("mod", "remainder"))) + 8 * op.fine * (
                name in _NEAR_ONE
            )

        return Part(box, y, 2, slack)

    shape = np.broadcast_shapes(*(x.shape for x in function.arrays))
    return Reading([shape], map(part, op.boxes(shape)))


def _bias(op: Call, name: str) -> Any:
    """The size of what is added to a product, which may have been rounded by then."""
    is_layer = name.startswith(("conv", "linear"))
    place, key = (2, "bias") if is_layer else _BIASES.get(name, (len(op.args), ""))
    bias = op.kwargs.get(key, op.args[place] if place < len(op.args) else None)
    if not isinstance(bias, StoredTensor):
        return None
    return (
        size(op.read(bias)).reshape(-1, *[1] * int(name[-2]))
        if "conv" in name
        else size(op.read(bias))
    )


def _sum(op: Call, name: str) -> Reading:
    """It is linear in each operand, so the same call on their sizes gives its terms' sizes."""
    function, dtype = Function(op, is_wide=True), as_dtype(op.output().dtype)
    arrays = (
        each_float(function.arrays, lambda x: x.astype(dtype))
        if op.is_autocast
        else function.arrays
    )
    (y,) = function(arrays := _widened(arrays))
    terms = functools.cache(lambda: abs(function(each_float(arrays, np.abs))[0]))

    @functools.cache
    def slack() -> Any:
        if "mean" in name or "avg" in name:
            count = max(arrays[0].size // max(y.size, 1), 1)
        else:
            count = int(abs(function(each_float(arrays, np.ones_like))[0]).max(initial=1))
        total, bias = op.summing(count, terms(), abs(y)), _bias(op, name)
        if name in _IN_OWN_DTYPE and (name != "einsum" or len(arrays) > 2):
            total = total + op.eps / 2 * math.sqrt(count) * terms()
        return total if bias is None else total + op.eps / 2 * (abs(y) + bias)

    part = Part.whole(y, 1, slack)
    if name.startswith("conv") and dtype == np.float32:
        part.widest_slack = lambda: slack() + _HF32_EPS * terms()
        part.carelessness = "computes in HF32, as torch_npu's convolutions do by default"
    return numbered([part])


def _sampled(op: Call, _: str) -> Reading:
    function = Function(op, is_wide=True)
    return sampled(op, function, _widened(function.arrays))


def _backward(op: Call, name: str) -> Reading:
    if name not in STABLE_BACKWARD:
        raise NotCovered(f"the backward pass of {op.type} is not covered")
    reading = _sampled(op, name)
    shapes = {at: x.shape for at, x in op.results.items()}
    if any(
        at >= len(reading.shapes) or math.prod(x) != math.prod(reading.shapes[at])
        for at, x in shapes.items()
    ):
        raise NotCovered(f"the backward record of {op.type} is of another autograd node than here")
    return reading


_BOUNDS: dict[str, Callable[[Call, str], Reading]] = {
    "exact": _exact,
    "choice": _choice,
    "elementary": _pointwise,
    "arithmetic": _pointwise,
    "sum": _sum,
    "statistic": _sampled,
}


def recomputed(op: Call, name: str) -> Reading:
    """`name` is the call's on the list of functions."""
    if op.gradients is not None:
        return _backward(op, name)
    is_rounded = is_float(as_dtype(op.output().dtype)) or family_of(name) == "choice"
    return _BOUNDS[family_of(name) if is_rounded else "exact"](op, name)
