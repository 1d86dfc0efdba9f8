"""Convolution, pooling and resizing, with PyTorch's arguments. `x` is `[batch, channels, ...]`."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from .._graph.value import Value
from .._native import Error
from ._late import Length, apply_late, has_values
from ._operands import Operand, apply, as_value, graph_of, operator, value_of

Steps: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["same", "valid"]


def _for_each_axis(x: Value, name: str, given: Any) -> list[Any]:
    count = value_of(x).ndim - 2
    if count < 1:
        raise Error(f"given {x!r}, expected a batch axis, a channel axis and at least one more")
    items = list(given) if isinstance(given, list | tuple | np.ndarray) else [given] * count
    if len(items) != count:
        raise Error(f"given {name}={given!r}, expected one number or {count}")
    return items


def _window(x: Value, stride: Steps, padding: Padding, dilation: Steps) -> dict[str, Any]:
    pads: Any = "same_upper"
    if not isinstance(padding, str) or padding != "same":
        each = _for_each_axis(x, "padding", 0 if str(padding) == "valid" else padding)
        pads = [pad if np.ndim(pad) else [pad, pad] for pad in each]
    return {
        "strides": _for_each_axis(x, "stride", stride),
        "dilations": _for_each_axis(x, "dilation", dilation),
        "pads": pads,
    }


def _convolved(op: str, x: Value, weight: Operand, bias: Operand | None, **params: Any) -> Value:
    weights = [as_value(x.graph, y, x.dtype) for y in (weight, bias) if y is not None]
    return apply(op, x, *weights, has_bias=bias is not None, **params)


@operator
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Value:
    """As PyTorch's `conv1d`, `conv2d` or `conv3d`. An axis's padding may be a pair."""
    x = as_value(graph_of(x, weight, bias), x)
    window = _window(x, stride, padding, dilation)
    return _convolved("Conv", x, weight, bias, groups=groups, **window)


@operator
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Steps = 1,
    padding: Padding = 0,
    output_padding: Steps = 0,
    groups: int = 1,
    dilation: Steps = 1,
) -> Value:
    """As PyTorch's `conv_transpose1d`, `conv_transpose2d` or `conv_transpose3d`."""
    x = as_value(graph_of(x, weight, bias), x)
    params = _window(x, stride, padding, dilation)
    params["output_padding"] = _for_each_axis(x, "output_padding", output_padding)
    return _convolved("ConvTranspose", x, weight, bias, groups=groups, **params)


def _pooled(x: Value, function: str, kernel: Steps, ceil_mode: bool, *window: Any) -> Value:
    params = _window(x, *window) | {"kernel": _for_each_axis(x, "kernel_size", kernel)}
    return apply("Pool", x, function=function, ceil_mode=bool(ceil_mode), **params)


@operator
def max_pool(
    x: Value,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Padding = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
) -> Value:
    """As PyTorch's `max_pool1d`, `max_pool2d` or `max_pool3d`."""
    stride = kernel_size if stride is None else stride
    return _pooled(x, "max", kernel_size, ceil_mode, stride, padding, dilation)


@operator
def avg_pool(
    x: Value,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """As PyTorch's `avg_pool1d`, `avg_pool2d` or `avg_pool3d`."""
    stride = kernel_size if stride is None else stride
    function = "padded_mean" if count_include_pad else "mean"
    return _pooled(x, function, kernel_size, ceil_mode, stride, padding, 1)


def resized(
    x: Value, sizes: list[Length | None], scales: list[float | None], **params: Any
) -> Value:
    """Both lists have an item for each axis."""
    if not has_values(sizes):
        return apply("Resize", x, sizes=sizes, scales=scales, **params)
    dims = [dim if size is None else size for dim, size in zip(x.shape, sizes, strict=True)]
    return apply_late("Resize", x, dims, sizes=sizes, scales=scales, **params)[0]


_MODES = {
    "nearest": "nearest", "nearest-exact": "nearest", "linear": "linear", "bilinear": "linear",
    "trilinear": "linear", "cubic": "cubic", "bicubic": "cubic",
}  # fmt: skip


@operator
def resize(
    x: Value,
    size: Length | Sequence[Length] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Value:
    """As PyTorch's `interpolate`, but for its mode `area`."""
    if (size is None) == (scale_factor is None):
        raise Error("expected either size or scale_factor")
    if not isinstance(mode, str) or mode not in _MODES:
        raise Error(f"given mode={mode!r}, expected one of {', '.join(_MODES)}")
    is_nearest = _MODES[mode] == "nearest"
    if is_nearest and (align_corners or antialias):
        raise Error(f"given mode={mode!r}, which takes neither align_corners nor antialias")
    by_mode = {"nearest": "asymmetric", "nearest-exact": "tf_half_pixel_for_nn"}
    return resized(
        x,
        [None, None, *_for_each_axis(x, "size", size)],
        [None, None, *_for_each_axis(x, "scale_factor", scale_factor)],
        mode=_MODES[mode],
        coordinates="align_corners" if align_corners else by_mode.get(mode, "half_pixel"),
        rounding="floor",
        cubic_coefficient=-0.5 if antialias else -0.75,
        excludes_outside=bool(antialias),
        antialias=bool(antialias),
    )
