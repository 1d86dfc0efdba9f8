"""Operators that NumPy computes, whatever the device. A plan shows them as host tasks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array
from .._native import Error
from ..custom.python import Operator
from ..custom.specs import TensorSpec


class HostFunction(Operator):
    """`specs` takes the inputs' specs, and `function` their arrays. Both take the attributes."""

    def __init__(self, name: str, function: Callable[..., Any], specs: Callable[..., Any]) -> None:
        self.name, self.function, self.specs = f"Host{name}", function, specs

    def infer(self, inputs: list[Any], **attributes: Any) -> Any:
        return self.specs(*inputs, **attributes)

    def execute(
        self, inputs: list[Any], outputs: list[Array], workspace: Array, tiling: Any, **attrs: Any
    ) -> None:
        with np.errstate(all="ignore"):
            results = self.function(*inputs, **attrs)
        for out, y in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            out[...] = y


def _wide(x: Array) -> Array:
    return x.astype("float32") if x.dtype.itemsize == 2 else x


def _kept_boxes(corners: Array, order: Array, most: int, overlap: float) -> list[int]:
    """`order` has the candidates, best first."""
    low, high = (
        np.minimum(corners[:, :2], corners[:, 2:]),
        np.maximum(corners[:, :2], corners[:, 2:]),
    )
    areas, kept = (high - low).prod(1), list[int]()
    while len(order) and len(kept) < most:
        best, order = order[0], order[1:]
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = np.maximum(sides, 0).prod(1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > overlap)]
        kept.append(best)
    return kept


def _suppress(
    boxes: Array, scores: Array, most: Array, overlap: Array, least: Array, is_centred: bool
) -> tuple[Array, int]:
    """Rows of batch, class and box, then zeros; and the number of those rows."""
    if not 0 <= overlap.item() <= 1:
        raise Error(f"given an IoU threshold of {overlap.item()}, expected 0 to 1")
    if is_centred:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = np.concatenate([centres - halves, centres + halves], -1)
    rows, count = np.zeros((scores.size, 3), "int64"), 0
    for batch, kind in np.ndindex(scores.shape[:2]):
        own = scores[batch, kind]
        (order,) = np.nonzero(own > least.item())
        order = order[np.argsort(-own[order], kind="stable")]
        kept = order[
            _kept_boxes(boxes[batch, order], np.arange(len(order)), most.item(), overlap.item())
        ]
        rows[count : count + len(kept)] = np.stack(np.broadcast_arrays(batch, kind, kept), 1)
        count += len(kept)
    return rows, count


def _suppression_specs(boxes: TensorSpec, scores: TensorSpec, *_: Any, **__: Any) -> Any:
    if (boxes.ndim, scores.ndim) != (3, 3) or boxes.shape != (*scores.shape[::2], 4):
        raise Error("expected boxes of [batch, n, 4] and scores of [batch, classes, n]")
    return [TensorSpec((scores.size, 3), "int64"), TensorSpec((), "int64")]


def _bin_taps(start: Any, size: Any, bins: int, ratio: int, length: int) -> tuple[Array, Array]:
    """The places and weights along one axis, as `[2 neighbours, bins, samples]`."""
    count = max(ratio if ratio > 0 else math.ceil(size / bins), 0)
    width, steps = size / bins, np.arange(count, dtype=size.dtype) + 0.5
    at = start + np.arange(bins, dtype=size.dtype)[:, None] * width + steps * width / max(count, 1)
    is_inside, at = (at >= -1) & (at <= length), at.clip(0, length - 1)
    below = at.astype("int64")
    above = (at - below).astype(size.dtype)
    return np.stack([below, np.minimum(below + 1, length - 1)]), np.stack(
        [1 - above, above]
    ) * is_inside


def _roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    shape: list[int],
    ratio: int,
    scale: float,
    **mode: bool,
) -> Array:
    y, x = np.zeros((len(rois), x.shape[1], *shape)), _wide(x)
    corners = _wide(rois) * scale - 0.5 * mode["is_aligned"]
    if ((images < 0) | (images >= len(x))).any() or not (abs(corners) < 1 << 16).all():
        raise Error(f"expected batch indices below {len(x)}, and corners within 65,536 pixels")
    for out, (left, top, right, bottom), image in zip(y, corners, images, strict=True):
        sizes = np.maximum([bottom - top, right - left], -np.inf if mode["is_aligned"] else 1)
        (rows, down), (columns, across) = map(
            _bin_taps, (top, left), sizes, shape, [ratio] * 2, x.shape[2:]
        )
        if not rows.size * columns.size:
            continue
        terms = x[image][:, rows[..., None, None, None], columns] * (
            down[..., None, None, None] * across
        )
        summed = 1, 3, 4, 6
        out[...] = terms.max(summed) if mode["is_max"] else 4 * terms.mean(summed)
    return y


def _fourier(x: Array, *, axis: int, length: int, is_inverse: bool, is_onesided: bool) -> Array:
    wide = _wide(x)
    signal = wide[..., 0] + 1j * wide[..., 1] if x.shape[-1] == 2 else wide[..., 0]
    if is_inverse and is_onesided:
        return np.fft.irfft(signal, length or None, axis)[..., None]
    y = (np.fft.ifft if is_inverse else np.fft.fft)(signal, length or None, axis)
    y = y.take(range(y.shape[axis] // 2 + 1), axis) if is_onesided else y
    return np.stack([y.real, y.imag], -1)


def _fourier_spec(
    x: TensorSpec, *, axis: int, length: int, is_inverse: bool, is_onesided: bool
) -> Any:
    *shape, parts = x.shape
    if parts not in (1, 2):
        raise Error(f"given a last axis of {parts}, expected 1 for real or 2 for complex")
    if is_inverse and is_onesided:
        shape[axis] = length or 2 * (shape[axis] - 1)
    else:
        shape[axis] = (length or shape[axis]) // 2 + 1 if is_onesided else length or shape[axis]
    return TensorSpec((*shape, 1 if is_inverse and is_onesided else 2), x.dtype)


SUPPRESSION = HostFunction("NonMaxSuppression", _suppress, _suppression_specs)
ROI_ALIGN = HostFunction(
    "RoiAlign",
    _roi_align,
    lambda x, rois, _, shape, **__: TensorSpec((rois.shape[0], x.shape[1], *shape), x.dtype),
)
FOURIER = HostFunction("DFT", _fourier, _fourier_spec)
DETERMINANT = HostFunction(
    "Det", lambda x: np.linalg.det(x.astype("float64")), lambda x: TensorSpec(x.shape[:-2], x.dtype)
)
BIT_CAST = HostFunction(
    "BitCast", lambda x, dtype: x.view(dtype), lambda x, dtype: TensorSpec(x.shape, dtype)
)

PURE: tuple[HostFunction, ...] = SUPPRESSION, ROI_ALIGN, FOURIER, DETERMINANT, BIT_CAST


def random(distribution: str, seed: float | None) -> HostFunction:
    """float32 numbers in its input's shape. Each run draws new ones."""
    # The generator of ONNX's reference, so that a seeded dropout gives its mask.
    generator = np.random.RandomState(None if seed is None else int(seed) % (1 << 32))
    draw = generator.standard_normal if distribution == "Normal" else generator.random_sample
    return HostFunction(
        f"Random{distribution}",
        lambda x: draw(x.shape),
        lambda x: TensorSpec(x.shape, "float32"),
    )
