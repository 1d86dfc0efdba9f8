"""Working on a tensor a tile at a time, so that memory does not follow its size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from .._arrays import Array, as_dtype
from .._dumps.binfile import StoredTensor

Box: TypeAlias = tuple[slice, ...]
Shape: TypeAlias = tuple[int, ...]

TILE = 1 << 16
"""Elements. In float64, a few such tiles stay in the second-level cache."""


def spans(length: int, step: int) -> list[slice]:
    """An empty axis has one, which is empty."""
    step = max(step, 1)
    return [slice(at, min(at + step, length)) for at in range(0, max(length, 1), step)]


def boxes(shape: Sequence[int], size: int, whole: Collection[int] = ()) -> Iterator[Box]:
    """In row-major order. Each has at most `size` elements, unless the `whole` axes have more."""
    if math.prod(shape) <= size:
        return iter([tuple(slice(0, length) for length in shape)])
    room, steps = size // math.prod(shape[axis] for axis in whole), []
    for axis in reversed(range(len(shape))):
        steps.append(shape[axis] if axis in whole else room)
        room //= 1 if axis in whole else shape[axis]
    return itertools.product(*map(spans, shape, reversed(steps)))


def extent(box: Box) -> Shape:
    return tuple(span.stop - span.start for span in box)


def within(outer: Box, inner: Box) -> Box:
    """`inner` counts from the corner of `outer`."""
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(a.start + b.start, a.start + b.stop) for a, b in pairs)


def across(box: Box, axis: int) -> Box:
    """With all of that axis."""
    return (*box[:axis], slice(None), *box[axis + 1 :])


def broadcast_box(shape: Sequence[int], box: Box) -> Box:
    """The part of a tensor of `shape` that broadcasts to `box`."""
    own = zip(shape, box[len(box) - len(shape) :], strict=True)
    return tuple(slice(0, 1) if length == 1 else span for length, span in own)


class OnDisk:
    """A row-major tensor in its file. A box that is one run of elements is read alone."""

    def __init__(self, tensor: StoredTensor, shape: Sequence[int]) -> None:
        self._tensor, self.dtype = tensor, as_dtype(tensor.dtype)
        # An array of no bytes checks the shape, and works out a length of -1.
        self.shape: Shape = np.empty(tensor.shape, "V0").reshape(shape).shape
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self._whole = cache(lambda: tensor.array.reshape(shape))

    def reshape(self, shape: Sequence[int]) -> OnDisk:
        return OnDisk(self._tensor, shape)

    def __getitem__(self, box: Box) -> Array:
        ranges = [range(length)[span] for length, span in zip(self.shape, box, strict=True)]
        lengths = [len(chosen) for chosen in ranges]
        if 0 in lengths:
            return np.empty(lengths, self.dtype)
        first, last = (np.ravel_multi_index([x[at] for x in ranges], self.shape) for at in (0, -1))
        if last - first >= math.prod(lengths):
            return self._whole()[box]
        return self._tensor._record.read_run(int(first), int(last) + 1).reshape(lengths)


Tiled: TypeAlias = Array | OnDisk


def tile_of(x: Tiled, box: Box) -> Array:
    """What broadcasts to `box`."""
    return np.asarray(x[broadcast_box(x.shape, box)])


def is_plain(tensor: StoredTensor) -> bool:
    return tensor.logical_shape == tensor.shape and not tensor.format.startswith("FRACTAL")


def logical_shape(tensor: StoredTensor) -> tuple[int, ...] | None:
    # PyTorch's tensors keep their logical shape when their bytes are blocked.
    is_logical = tensor.format == "FRACTAL_NZ" and len(tensor.shape) < 4
    return tensor.shape if is_logical else tensor.logical_shape
