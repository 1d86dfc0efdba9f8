"""Between BinFiles, NumPy's files and safetensors, and out of GE's files."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from .. import _native
from .._arrays import Array
from .._native import Error
from .array_files import write_npy, write_safetensors
from .binfile import StoredTensor, save, to_format
from .output_files import PathLike, check_apart, replacing
from .read import open_dump

_AXIS_ORDERS = ("NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC")
_LOGICAL_AXES = {"NC1HWC0": "NCHW", "FRACTAL_Z": "NCHW", "NDC1HWC0": "NCDHW"}


def _logical(tensor: StoredTensor, shape: Sequence[int] | None, stored: bool) -> Array:
    return tensor.array if stored else tensor.logical(shape)


def _reordered(array: Array, source: str, target: str) -> Array:
    """Moves the axes, if both formats name the same ones."""
    given, wanted = (_LOGICAL_AXES.get(format, format) for format in (source, target))
    if given in _AXIS_ORDERS and sorted(given) == sorted(wanted) and len(given) == array.ndim:
        return array.transpose([given.index(axis) for axis in wanted])
    return array


def _extras(tensor: StoredTensor) -> list[str]:
    """What a new BinFile would lack. A `data=` line only says where the bytes are."""
    return [name for name in (*tensor.attributes, *tensor.objects) if name != "data"]


def convert(
    source: PathLike,
    target: PathLike,
    *,
    tensor: str | None = None,
    shape: Sequence[int] | None = None,
    format: str | None = None,
    stored: bool = False,
) -> list[str]:
    """Write the tensors of `source` as `.bin`, `.npy` or `.safetensors`, and return their names.

    Only safetensors holds several; otherwise `tensor` picks one, as in `output.0`. A blocked format
    is undone, for the logical `shape` if that is given, unless `stored` keeps the stored bytes. A
    BinFile keeps its source's format unless `format` or `shape` asks for another.
    """
    dump, target = open_dump(source), Path(target)
    if tensor is None and dump.problems:
        raise Error(dump.problems[0])
    tensors = {name: found.stored for name, found in dump.named(tensor).items()}
    check_apart([target], [source, *(x._record.path for x in tensors.values() if x.has_data)])
    suffix, names = target.suffix.lower(), list(tensors)
    if suffix not in (".bin", ".npy", ".safetensors"):
        raise Error(f"given the target {target}, expected a .bin, .npy or .safetensors file")
    if format is not None and suffix != ".bin":
        raise Error(f"given the format {format}, but only a .bin file records one")
    if stored and (format is not None or shape is not None):
        raise Error("stored keeps the bytes as they are, so it takes no format or shape")
    if suffix != ".safetensors" and len(names) != 1:
        raise Error(
            f"{source} has {len(names)} tensors; pick one of {names[:20]}, or use safetensors"
        )
    if suffix == ".safetensors":
        write_safetensors(target, {key: _logical(x, shape, stored) for key, x in tensors.items()})
        return names
    only = tensors[names[0]]
    if suffix == ".npy":
        write_npy(target, _logical(only, shape, stored))
    elif extras := _extras(only):
        is_own_file = tensor is None and only._record.path == Path(source).absolute()
        if not is_own_file or format is not None or shape is not None:
            raise Error(f"{source} also has {extras}, which a new .bin file would lose; use .npy")
        with replacing(target) as written:
            shutil.copy(source, written)
    elif format is None and shape is None:
        save(target, only)
    else:
        array, format = _logical(only, shape, False), format or "ND"
        array = _reordered(array, only.format, format.upper())
        _native.save(target, to_format(array, format), format, array.shape)
    return names
