"""Operators that move elements and change none."""

import itertools
import math
from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array
from ..value import Value
from .recorded import Expected, Outputs, Recorded, Unchecked


def moved(op: Recorded, function: Any, *arrays: Array, **fixed: Any) -> Outputs:
    results = op.run(function, *arrays, wide=None, **fixed)
    return [Expected(x) for x in (results if isinstance(results, list) else [results])]


def contested(op: Recorded, last: Expected, function: Any, *backwards: Array, **fixed: Any) -> Any:
    """Where an update repeats an index, any may win. In reverse order another one does."""
    return lambda _: op.run(function, *backwards, wide=None, **fixed) != last.value


def gather(op: Recorded) -> Outputs:
    (x, indices), shared = op.arrays("x", "indices"), op.param("batchDims", 0)
    axis = range(x.ndim)[op.param("axis", 0)]
    if not shared:
        return moved(op, ops.take, x, indices, axis=axis)
    if not 0 < shared <= axis or x.shape[:shared] != indices.shape[:shared]:
        raise Unchecked(f"its tensors do not share batchDims={shared} axes before axis {axis}")
    pairs = zip(*(t.reshape(-1, *t.shape[shared:]) for t in (x, indices)), strict=True)
    parts = [op.run(ops.take, a, np.asarray(b), wide=None, axis=axis - shared) for a, b in pairs]
    return [Expected(np.stack(parts).reshape(*x.shape[:shared], *parts[0].shape))]


def split(op: Recorded) -> Outputs:
    (x,), axis, sizes = op.arrays("x"), op.param("splitDim", 0), op.param("splitSizes", [])
    if sizes and sum(sizes) != x.shape[axis]:
        raise Unchecked(f"its splitSizes {list(sizes)} do not come to {x.shape[axis]}")
    if not 0 < (count := op.param("splitNum", 2)) <= 3:
        op.require(splitNum=2)
    return moved(op, _split, x, where=tuple(itertools.accumulate(sizes))[:-1] or count, axis=axis)


def _split(x: Value, where: Any, axis: int) -> list[Value]:
    return ops.split(x, where, axis)


def _joined(*parts: Value, axis: int) -> Value:
    return ops.concatenate(parts, axis)


def concat(op: Recorded) -> Outputs:
    count = 2 if op.type == "ConcatOperation" else len(op.inputs)
    parts = op.arrays(*(f"x{index}" for index in range(count)))
    return moved(op, _joined, *parts, axis=op.param("concatDim", 0))


def _sliced(x: Value, spans: tuple[tuple[int, int | None, int], ...]) -> Value:
    return x[tuple(slice(*span) for span in spans)]


def slicing(op: Recorded) -> Outputs:
    (x,), offsets, sizes = op.arrays("x"), op.param("offsets", list), op.param("size", list)
    steps, spans = op.param("steps", [1] * x.ndim), []
    for length, offset, count, step in zip(x.shape, offsets, sizes, steps, strict=True):
        start = offset + length * (offset < 0)
        stop = length if count == -1 else start + count * step
        if not 0 <= start <= length or count < -1 or stop - step >= length:
            raise Unchecked(f"its offsets and size reach outside {list(x.shape)}")
        spans.append((start, stop if stop >= 0 else None, step))
    return moved(op, _sliced, x, spans=tuple(spans))


def transpose(op: Recorded) -> Outputs:
    return moved(op, ops.transpose, *op.arrays("x"), axes=op.param("perm", list))


def _coordinates(x: Value) -> Value:
    return ops.stack(ops.nonzero(x))


def nonzero(op: Recorded) -> Outputs:
    (x,) = op.arrays("x")
    found = op.run(_coordinates, x, wide=None)
    padded = np.pad(found, [(0, 0), (0, x.size - found.shape[1])])
    return [Expected(padded), Expected(np.array(found.shape[1:]))]


def transdata(op: Recorded) -> Outputs:
    x = op.ports("x")["x"].array
    if (kind := op.param("transdataType", int)) == 2:
        x, block = x if x.ndim == 3 else x[None], 32 if x.dtype.itemsize == 1 else 16
        padded = np.pad(x, [(0, 0), (0, -x.shape[1] % 16), (0, -x.shape[2] % block)])
        blocks = padded.reshape(*padded.shape[:2], -1, block)
        return [
            Expected(op.run(ops.transpose, blocks, wide=None, axes=(0, 2, 1, 3)), is_stored=True)
        ]
    if kind != 1:
        raise Unchecked(f"{op.type} with transdataType={kind} is not covered")
    rows, columns = op.param("outCrops", [0, 0])
    plain = op.run(ops.transpose, x, wide=None, axes=(0, 2, 1, 3))
    return [Expected(plain.reshape(*plain.shape[:2], -1)[:, :rows, :columns])]


def relaid(op: Recorded) -> Outputs:
    """GE's TransData and ours, whose two tensors hold the same values once they are unblocked."""
    tensors = (*op.inputs, op.output())
    if "NHWC" in {x.format for x in tensors} or len({x.logical_shape for x in tensors}) > 1:
        raise Unchecked("the order of its tensors' logical axes is not recorded")
    return moved(op, ops.copy, *op.arrays("x"))


def _state(x: Value, name: str) -> Value:
    variable = x.graph.variable(name, np.zeros(x.shape, x.dtype))
    return ops.assign(variable, x)


def _cached(key: Value, value: Value, keys: Value, values: Value, slots: Value) -> Any:
    return ops.reshape_and_cache(key, value, _state(keys, "keys"), _state(values, "values"), slots)


def is_nz_cache(cache: Any, hidden: int) -> bool:
    """Whether it is `[blocks, hidden / 16, block size, 16]`."""
    return cache.format == "FRACTAL_NZ" or (
        math.prod(cache.shape[2:]) != hidden and cache.shape[1::2] == (hidden // 16, 16)
    )


def reshape_and_cache(op: Recorded) -> Outputs:
    has_value = len(op.inputs) != 3
    ports = op.ports("key", has_value and "value", "keyCache", has_value and "valueCache", "slots")
    new, caches, blocked = [], [], []
    for name in "key", "value" if has_value else "key":
        tokens, cache = op.read(ports[name]), ports[f"{name}Cache"]
        blocked.append(is_nz_cache(cache, hidden := math.prod(tokens.shape[1:])))
        plain = cache.array.swapaxes(1, 2) if blocked[-1] else cache.array
        new.append(tokens.reshape(len(tokens), 1, hidden))
        caches.append(plain.reshape(*plain.shape[:2], 1, hidden))
    results = op.run(_cached, *new, *caches, op.read(ports["slots"]), wide=None)
    stored = [
        x.reshape(*x.shape[:2], -1, 16).swapaxes(1, 2) if is_blocked else x.reshape(port.shape)
        for x, is_blocked, port in zip(
            results, blocked, op.inputs[1 + has_value : -1], strict=False
        )
    ]
    return [Expected(x, is_stored=True) for x in stored]


def _copied_at(x: Value, indices: Value, values: Value, axis: int) -> Value:
    return ops.index_copy(_state(x, "state"), indices, values, axis)


def index_copy(op: Recorded) -> Outputs:
    (x, indices, values), axis = op.arrays("x", "indices", "values"), op.param("axis", int)
    (last,) = moved(op, _copied_at, x, indices, values, axis=axis)
    last.also = contested(op, last, _copied_at, x, indices[::-1], np.flip(values, axis), axis=axis)
    return [last]


def assign(op: Recorded) -> Outputs:
    return moved(op, ops.copy, op.arrays("variable", "value")[1])


def memcpy(op: Recorded) -> Outputs:
    target, source = op.arrays(len(op.inputs) > 1 and "target", "source")
    (copied,) = moved(op, ops.copy, source)
    if target is not None:
        front, rest = (x.reshape(-1).view(np.uint8) for x in (copied.value, target))
        copied.value = np.concatenate([front, rest[front.size :]]).view(target.dtype)
    return [copied]


def broadcast_to(op: Recorded) -> Outputs:
    x, _ = op.arrays("x", len(op.inputs) == 2 and "shape")
    return moved(op, ops.broadcast_to, x, shape=op.output().logical_shape)


def shape(op: Recorded) -> Outputs:
    return moved(op, ops.shape, *op.arrays("x"))
