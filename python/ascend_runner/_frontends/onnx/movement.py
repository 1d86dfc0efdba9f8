"""Converters of the operators that make, reshape, select and rearrange tensors."""

import math
from functools import reduce
from itertools import accumulate, pairwise
from operator import and_
from typing import Any

import numpy as np

from ... import ops
from ..._arrays import is_float
from ..._graph.value import Value
from ..._native import Error, UnsupportedError
from ...ops._late import Length, apply_late, has_values, static_length, unknown
from ...ops.selection import count_of_steps, guarded, positions
from ...ops.shapes import axis_index, length_of, reshaped
from ..values import (
    Constant,
    along,
    as_type,
    axes_of,
    channelwise,
    fixed_lengths,
    flattened,
    larger,
    lengths,
    number,
    numbers,
    positions_along,
    product,
    widened,
)
from . import converters
from .converters import CONVERTERS, choice, converts, dtype_of

Ints = list[int] | None

_FAR = int(np.iinfo(np.int64).max)


def _is_static(x: Value) -> bool:
    return all(isinstance(dim, int) for dim in x.shape)


def _choose(condition: Any, a: Length, b: Length) -> Length:
    return ops.where(condition, a, b) if isinstance(condition, Value) else a if condition else b


def _for_each_axis(rank: int, axes: list[Length], given: list[Length], default: int) -> list[Any]:
    """Spread what is `given` for some axes over all of them."""
    if len(axes) != len(given):
        raise Error(f"given {len(given)} numbers for {len(axes)} axes")
    spread: list[Length] = [default] * rank
    for axis, item in zip(axes, given, strict=True):
        if isinstance(axis, int):
            spread[axis] = item
        else:
            # Looking it up fails the run if there is no such axis.
            axis = ops.take(np.arange(rank), axis)
            spread = [_choose(axis == at, item, old) for at, old in enumerate(spread)]
    return spread


CONVERTERS.update(
    Identity=lambda x: x,
    Flatten=lambda x, *, axis=1: flattened(x, axis),
    Transpose=lambda x, *, perm=None: ops.transpose(x, perm),
    Concat=lambda *xs, axis: ops.concatenate(xs, axis),
    Unsqueeze=lambda x, given=None, *, axes=None: ops.expand_dims(
        x, axes if given is None else axes_of(given)
    ),
    GatherElements=lambda x, indices, *, axis=0: ops.take_along_axis(x, indices, axis),
    Compress=lambda x, condition, *, axis=None: ops.compress(condition, x, axis),
)


@converts("Squeeze")
def _squeeze(x: Value, given: Value | None = None, *, axes: list[int] | None = None) -> Value:
    if given is None and axes is None:
        fixed_lengths(x)
    return ops.squeeze(x, axes if given is None else axes_of(given))


@converts("Constant")
def _constant(
    *,
    value: Value | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Any:
    floats, ints = [value_float, value_floats], [value_int, value_ints]
    given: list[Any] = [np.asarray(x, "float32") for x in floats if x is not None]
    given += [np.asarray(x, "int64") for x in ints if x is not None]
    given += [] if value is None else [value]
    if len(given) != 1:
        raise Error(f"given {len(given)} values, expected one")
    return given[0]


@converts("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: Constant | None = None) -> Value:
    fill = np.zeros((), "float32") if value is None else value.array.reshape(())
    return ops.broadcast_to(Constant(shape.graph, fill), axes_of(shape))


class _Shape(Value):
    """A dynamic shape, whose static lengths can still be picked as constants."""

    def __init__(self, value: Value, dims: tuple[int | str | None, ...]) -> None:
        super().__init__(value.graph, value._index)
        self.dims = dims


@converts("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Any:
    dims = x.shape[start:end]
    if all(isinstance(dim, int) for dim in dims):
        return np.array(dims, "int64")
    return _Shape(ops.shape(x)[start:end], dims)


@converts("Gather")
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Any:
    if isinstance(x, _Shape) and isinstance(indices, Constant):
        picked = np.take(np.array(x.dims, object), indices.array.reshape(-1), axis)
        if all(isinstance(dim, int) for dim in picked):
            return picked.astype("int64").reshape(indices.shape)
    return ops.take(x, indices, axis)


@converts("Size")
def _size(x: Value) -> Any:
    return np.array(product(lengths(x)), "int64") if _is_static(x) else ops.prod(ops.shape(x))


@converts("Range")
def _range(start: Value, stop: Value, step: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    first, last, stride = (widened(x.reshape(())) for x in (start, stop, step))
    count: Length
    if all(isinstance(x, Constant) for x in (start, stop, step)) and not is_float(dtype):
        count = max(0, -((number(start) - number(stop)) // number(step)))
    else:
        count = count_of_steps(first, last, stride)
    return as_type(as_type(positions(start.graph, count), first.dtype) * stride + first, dtype)


@converts("Reshape")
def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    dims = axes_of(shape)
    copies_zeros = not allowzero and (isinstance(dims, Value) or 0 in dims)
    return reshaped("Reshape", x, dims, copies_zeros=copies_zeros)


@converts("Expand")
def _expand(x: Value, shape: Value) -> Value:
    given = axes_of(shape)
    dims = unknown(x, max(static_length(shape) - x.ndim, 0))
    return apply_late("BroadcastTo", x, dims, shape=given, both_ways=True)[0]


@converts("Tile")
def _tile(x: Value, repeats: Value) -> Value:
    counts = axes_of(repeats)
    if not isinstance(counts, Value) and counts == [1] * x.ndim:
        return x
    return apply_late("Tile", x, unknown(x, 0), repeats=counts)[0]


@converts("Slice")
def _slice(
    x: Value, *inputs: Value | None, starts: Ints = None, ends: Ints = None, axes: Ints = None
) -> Value:
    lists = [y if y is None else numbers(y) for y in inputs] or [starts, ends, axes]
    firsts, lasts, chosen, steps = converters.first(4, lists)
    chosen = list(range(len(firsts))) if chosen is None else chosen
    given = firsts, lasts, [1] * len(firsts) if steps is None else steps
    bounds = [_for_each_axis(x.ndim, chosen, *p) for p in zip(given, (0, _FAR, 1), strict=True)]
    key = []
    for axis, (start, stop, step) in enumerate(zip(*bounds, strict=True)):
        if isinstance(step, Value) or step < 0:
            # Going backwards from before the first element takes it, unlike in Python.
            start = larger(start, -length_of(x, axis))
        is_whole = not has_values([start, stop, step]) and (start, stop, step) == (0, _FAR, 1)
        key.append(slice(None) if is_whole else slice(start, stop, step))
    return x[tuple(key)]


@converts("Split")
def _split(
    x: Value,
    given: Value | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Value]:
    sizes: Any = split if given is None else numbers(given)
    length = length_of(x, axis)
    if sizes is None:
        # Only with `num_outputs` may the last part be shorter.
        each = (length + outputs - 1) // outputs
        last = each if num_outputs is None else length - each * (outputs - 1)
        sizes = [each] * (outputs - 1) + [last]
    cuts = [0, *accumulate(sizes)]
    holds = reduce(and_, [size >= 0 for size in sizes], cuts[-1] == length)
    cuts[1] = guarded(cuts[1], holds, "sizes that add up to the length")
    return [along(x, axis, slice(*ends)) for ends in pairwise(cuts)]


@converts("Pad")
def _pad(
    x: Value,
    given: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    pads: Ints = None,
    value: float = 0,
) -> Value:
    if mode not in ("constant", "edge", "wrap", "reflect"):
        raise UnsupportedError(f"mode={mode!r}")
    chosen: list[Any] = list(range(x.ndim)) if axes is None else numbers(axes)
    amounts: list[Any] = (pads or []) if given is None else numbers(given)
    halves = amounts[: len(chosen)], amounts[len(chosen) :]
    before, after = (_for_each_axis(x.ndim, chosen, half, 0) for half in halves)
    changes = [has_values(pair) or any(pair) for pair in zip(before, after, strict=True)]
    if not any(changes):
        return x
    fill = Constant(x.graph, np.array(value, x.dtype)) if fill is None else fill.reshape(())
    dims = [None if is_changed else dim for dim, is_changed in zip(x.shape, changes, strict=True)]
    inputs = [x, fill] if mode == "constant" else [x]
    return apply_late("Pad", inputs, dims, before=before, after=after, mode=mode)[0]


@converts("Trilu")
def _trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return apply_late("Trilu", x, x.shape, k=0 if k is None else number(k), upper=bool(upper))[0]


@converts("EyeLike")
def _eye_like(x: Value, *, k: int = 0, dtype: int | None = None) -> Value:
    rows, columns = (positions(x.graph, length) for length in lengths(x, (-2, -1)))
    return as_type(columns - rows[:, None] == k, x.dtype if dtype is None else dtype_of(dtype))


@converts("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    int64, count = np.dtype("int64"), number(depth)
    count = as_type(count, int64) if isinstance(count, Value) else int(count)
    wanted = ops.expand_dims(as_type(indices, int64), axis)
    at = positions_along(wanted, axis, count)
    return ops.where((wanted == at) | (wanted == at - count), values[1], values[0])


def _as_rows(x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value, list[Length]]:
    """`x` as a table, the row that each tuple of `indices` means, and the shape of a row."""
    (depth,) = fixed_lengths(indices, [-1])
    outer, inner = (
        lengths(x, range(batch_dims + depth)),
        lengths(x, range(batch_dims + depth, x.ndim)),
    )
    ones = [1] * (indices.ndim - 1 - batch_dims)
    row = ops.reshape(positions(x.graph, product(outer[:batch_dims])), outer[:batch_dims] + ones)
    for at, length in enumerate(outer[batch_dims:]):
        # Looking an index up checks it, and counts a negative one from the end.
        row = row * length + ops.take(positions(x.graph, length), indices[..., at])
    return ops.reshape(x, [product(outer), product(inner)]), row, inner


@converts("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    table, row, inner = _as_rows(x, indices, batch_dims)
    return ops.reshape(ops.take(table, row, 0), lengths(row) + inner)


@converts("Scatter")
@converts("ScatterElements")
def _scatter(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Any = "none"
) -> Value:
    if reduction not in ("none", "add", "mul", "max", "min"):
        raise UnsupportedError(f"reduction={reduction!r}")
    return ops.scatter(x, indices, updates, axis, None if reduction == "none" else reduction)


@converts("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    table, row, inner = _as_rows(x, indices, 0)
    dims = [product(lengths(row)), product(inner)]
    rows = ops.broadcast_to(ops.reshape(row, [dims[0], 1]), dims)
    updated = _scatter(table, rows, ops.reshape(updates, dims), reduction=reduction)
    return ops.reshape(updated, lengths(x))


@converts("TopK")
def _top_k(
    x: Value,
    given: Value | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> Any:
    return ops.top_k(x, k if given is None else number(given), axis, largest=bool(largest))


@converts("NonZero")
def _nonzero(x: Value) -> Value:
    return ops.stack(ops.nonzero(x)) if x.ndim else ops.flatnonzero(x)[None][:0]


@converts("Unique")
def _unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if axis is None or x.ndim == 1:
        values, firsts, inverse, counts = ops.unique(x)
    else:
        _, firsts, inverse, counts = ops.unique(_ranks_of_slices(x, axis))
        values = ops.take(x, firsts, axis)
    if sorted:
        return [values, firsts, inverse, counts]
    order = ops.argsort(firsts)
    return [
        ops.take(values, order, axis),
        firsts[order],
        ops.argsort(order)[inverse],
        counts[order],
    ]


def _ranks_of_slices(x: Value, axis: int) -> Value:
    """Numbers that are ordered, and equal, as the slices along `axis` are."""
    others = [at for at in range(x.ndim) if at != axis_index(axis, x.ndim)]
    rest = [x.shape[at] for at in others]
    sizes = [dim for dim in rest if isinstance(dim, int)]
    if len(sizes) < len(rest) or not 0 < math.prod(sizes) <= 256:
        raise UnsupportedError("an axis whose slices are dynamic, empty or over 256 elements")
    table, count = flattened(ops.transpose(x, [axis, *others]), 1), length_of(x, axis)
    ranks = ops.unique(table[:, 0])[2]
    for column in range(1, math.prod(sizes)):
        ranks = ops.unique(ranks * count + ops.unique(table[:, column])[2])[2]
    return ranks


@converts("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, height, width = lengths(x)
    depth, block = depth // blocksize**2, [blocksize] * 2
    if mode not in ("DCR", "CRD"):
        raise UnsupportedError(f"mode={mode!r}")
    split = [*block, depth] if mode == "DCR" else [depth, *block]
    order = [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3]
    moved = ops.transpose(ops.reshape(x, [batch, *split, height, width]), order)
    return ops.reshape(moved, [batch, depth, height * blocksize, width * blocksize])


@converts("ReverseSequence")
def _reverse_sequence(x: Value, counts: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    at, ends = (
        positions_along(x, time_axis, length_of(x, time_axis)),
        channelwise(x, counts, batch_axis),
    )
    return ops.take_along_axis(
        x, ops.broadcast_to(ops.where(at < ends, ends - 1 - at, at), lengths(x)), time_axis
    )


@converts("TensorScatter")
def _tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    at = positions_along(update, axis, length_of(update, axis))
    at = at if starts is None else at + channelwise(update, starts, 0)
    at = (
        at % length_of(cache, axis)
        if choice("mode", mode, "linear", "circular") == "circular"
        else at
    )
    return ops.scatter(cache, ops.broadcast_to(at, lengths(update)), update, axis)
