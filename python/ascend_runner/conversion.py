"""Between BinFiles, NumPy's files and safetensors, and out of GE's files."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._arrays import Array, as_contiguous, as_dtype, is_numpys
from ._native import Error, UnsupportedError
from .binfile import StoredTensor, save, to_format
from .stored_dump import open_dump
from .tensor_files import read_numpy

PathLike: TypeAlias = str | os.PathLike[str]
ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors")

_AXIS_ORDERS = ("NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC")
_LOGICAL_AXES = {"NC1HWC0": "NCHW", "FRACTAL_Z": "NCHW", "NDC1HWC0": "NCDHW"}
_SAFETENSORS_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64", "F8_E5M2": "float8_e5m2"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"},
}


def _read_safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    try:
        # Its NumPy reader lacks the float8 types.
        tensors = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"cannot read {path}: {error}") from None
    arrays = {}
    for name, tensor in sorted(tensors, key=lambda item: item[0]):
        if (dtype := _SAFETENSORS_TYPES.get(tensor["dtype"])) is None:
            raise UnsupportedError(f"{path}: {name!r} is {tensor['dtype']}, which NumPy lacks")
        arrays[name] = np.frombuffer(tensor["data"], as_dtype(dtype)).reshape(tensor["shape"])
    return arrays


def read_arrays(path: Path) -> dict[str, Array]:
    """Those of a file with one of `ARRAY_SUFFIXES`, by name."""
    found = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else read_numpy(path)
    return found if isinstance(found, dict) else {path.stem: found}


def read_tensors(path: PathLike, name: str | None = None) -> dict[str, StoredTensor | Array]:
    """The tensors of a file of any kind, or of an operator's folder, or the one called `name`."""
    path = Path(path)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        found: dict[str, Any] = read_arrays(path)
        read = found.__getitem__
    else:
        dump = open_dump(path)
        found = {(x.name if len(dump.nodes) == 1 else x.path): x for x in dump.tensors}

        def read(key: str, /) -> Any:
            return found[key].stored

    if name is not None and name not in found:
        raise Error(f"{path} has no tensor {name!r}; it has {list(found)[:20]}")
    return {key: read(key) for key in ([name] if name is not None else found)}


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which then takes the target's place in one step."""
    try:
        with tempfile.TemporaryDirectory(dir=target.resolve().parent) as folder:
            yield (written := Path(folder, "file"))
            written.replace(target.resolve())
    except OSError as error:
        raise Error(f"cannot write {target}: {error.strerror}") from None


def _write_npy(path: Path, array: Array) -> None:
    with _replacing(path) as written, written.open("wb") as file:
        if is_numpys(array.dtype):
            return np.save(file, array)
        # NumPy's files lack the type. float32 holds it exactly, and a second array names it.
        np.save(file, array.astype("float32"))
        return np.save(file, np.array(array.dtype.name))


def _write_safetensors(path: Path, arrays: dict[str, Array]) -> None:
    import safetensors.numpy

    try:
        with _replacing(path) as written:
            written.write_bytes(safetensors.numpy.save(arrays))
    except safetensors.SafetensorError as error:
        raise Error(f"cannot write {path}: {error}") from None


def _logical(tensor: StoredTensor | Array, shape: Sequence[int] | None, stored: bool) -> Array:
    if isinstance(tensor, StoredTensor):
        return tensor.array if stored else tensor.logical(shape)
    if shape is not None and tuple(shape) != tensor.shape:
        raise Error(
            f"given the shape {list(shape)}, but it is {list(tensor.shape)} and not blocked"
        )
    array: Array = as_contiguous(tensor)
    return array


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
    target, tensors = Path(target), read_tensors(source, tensor)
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
        _write_safetensors(target, {key: _logical(x, shape, stored) for key, x in tensors.items()})
        return names
    only = tensors[names[0]]
    if suffix == ".npy":
        _write_npy(target, _logical(only, shape, stored))
    elif isinstance(only, StoredTensor) and (extras := _extras(only)):
        is_own_file = tensor is None and Path(source).is_file() and "data" not in only.attributes
        if not is_own_file or format is not None or shape is not None:
            raise Error(f"{source} also has {extras}, which a new .bin file would lose; use .npy")
        with _replacing(target) as written:
            shutil.copy(source, written)
    elif format is None and shape is None:
        save(target, only)
    else:
        array, format = _logical(only, shape, False), format or "ND"
        if isinstance(only, StoredTensor):
            array = _reordered(array, only.format, format.upper())
        _native.save(target, to_format(array, format), format, array.shape)
    return names
