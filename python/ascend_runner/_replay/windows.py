"""Convolution and pooling, an image at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays import Array, as_dtype, is_float
from ..ops._operands import apply
from .engine import FLOAT32, FLOAT64
from .expected import Part, Reading, size, wide
from .own import exact, own_operator, results_of
from .pointwise import activation_slack
from .recorded import Mapping, Recorded
from .tiles import Box, Shape, spans

_PATCH_ELEMENTS = 1 << 24
"""How many of the windows' elements are held at once in float64."""

_PIECEWISE = {
    "clip": np.clip,
    "leaky_relu": lambda x, alpha: np.where(x < 0, x * alpha, x),
    "hard_sigmoid": lambda x, a, b: np.clip(x * a + b, 0, 1),
    "hard_swish": lambda x, a, b: x * np.clip(x * a + b, 0, 1),
}


def _images(shape: Shape) -> Iterator[Box]:
    return ((slice(at, at + 1), *(slice(0, n) for n in shape[1:])) for at in range(shape[0]))


def _unary(x: Any, name: str) -> Any:
    return apply("Unary", x, function=name)


def _activated(op: Recorded, given: Any, x: Array, moved: Array) -> tuple[Array, Any]:
    """The result, and its slack if `x` may have `moved`."""
    if isinstance(given, str):
        y, *others = (op.run(_unary, at, name=given) for at in (x, x + moved, x - moved))
        own = 8 * op.fine if given == "sigmoid" else activation_slack(op, given, x, y)
    else:
        ((name, numbers),) = given.items()
        function: Any = _PIECEWISE[name]
        y, *others = (function(at, *np.ravel(numbers)) for at in (x, x + moved, x - moved))
        own = 4 * op.fine * (1 + abs(x)) * name.startswith("hard")
    return y, np.maximum(*(abs(other - y) for other in others)) + own


def _convolution(op: Recorded, shapes: list[Shape]) -> Reading:
    if not is_float(as_dtype(op.inputs[0].dtype)):
        return exact(op, shapes)
    epilogue, is_plain = op.params.get("epilogue", {}), op.params["op"] == "Conv"
    steps = [epilogue.get(f"has_{name}") and name for name in ("scale", "shift", "residual")]
    images, *rest = op.sources("x", "weight", op.params["has_bias"] and "bias", *steps)
    whole = (slice(None),) * images.ndim
    weight, taps = rest[0][whole], math.prod(rest[0].shape[2:])
    bias, scale, shift = (
        neutral if x is None else wide(x[whole[:1]]).reshape(-1, *[1] * (images.ndim - 2))
        for x, neutral in zip(rest[1:4], (0, 1, 0), strict=True)
    )
    bare: dict[str, Any] = {"has_bias": False, "epilogue": {}}
    # Products of half types are exact in float32.
    exact_type = FLOAT32 if weight.dtype.itemsize == 2 else FLOAT64
    step = _PATCH_ELEMENTS // max(taps * math.prod(shapes[0][2:]), 1)
    is_cut = is_plain and op.params["groups"] == 1 and exact_type == FLOAT64

    def part(box: Box) -> Part:
        x = images[(box[0], *whole[1:])]
        cuts = spans(x.shape[1], step) if is_cut else [slice(None)]
        pieces = (results_of(op, x[:, at], weight[:, at], wide=exact_type, **bare) for at in cuts)
        total: Any = sum(wide(y) for (y,) in pieces)
        (terms,) = results_of(op, abs(x), abs(weight), wide=FLOAT32, **bare)
        count = weight.size // max(shapes[0][1], 1)
        # The sum may be rounded before its bias is added.
        slack = op.summing(count, wide(terms), abs(total)) + op.eps / 2 * (abs(total) + abs(bias))
        added: list[Any] = [shift, 0 if rest[4] is None else wide(rest[4][box])]
        y = (total + bias) * scale + sum(added)
        slack = slack * abs(scale) + op.eps * sum(map(abs, added))
        if activation := epilogue.get("activation"):
            y, slack = _activated(op, activation, y, slack + op.eps * abs(y))
        return Part(box, y, 2, lambda: slack)

    return Reading(shapes, map(part, _images(shapes[0])))


def _mean(op: Recorded, shapes: list[Shape]) -> Reading:
    (images,), count = op.sources("x"), math.prod(op.params["kernel"])
    step = _PATCH_ELEMENTS // max(count * math.prod(shapes[0][2:]), 1)

    def part(box: Box) -> Part:
        x = images[(*box[:2], *[slice(None)] * (images.ndim - 2))]
        (y,) = results_of(op, x)
        return Part(box, y, 1, lambda: op.summing(count, results_of(op, size(x))[0], abs(y)))

    cuts = spans(shapes[0][1], step)
    return Reading(shapes, (part((x[0], at, *x[2:])) for x in _images(shapes[0]) for at in cuts))


MAPPINGS: dict[str, Mapping] = {
    "Convolution": own_operator("Conv", _convolution),
    "ConvolutionTranspose": own_operator("ConvTranspose", _convolution),
    "MaxPool": own_operator("Pool", exact),
    **dict.fromkeys(["AvgPool", "SumPool"], own_operator("Pool", _mean)),
}
