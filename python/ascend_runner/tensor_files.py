"""The files that the command line takes inputs from, and writes outputs to."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from ._arrays import Array, as_dtype, is_bfloat16
from ._native import Error
from .binfile import load

_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, TokenError)


def _read(path: Path) -> Array | dict[str, Array]:
    suffix = path.suffix.lower()
    if suffix == ".bin":
        stored = load(path)
        if stored.format not in ("ND", "NCHW", "NHWC"):
            raise Error(f"{path}: given the format {stored.format}, expected ND")
        return stored.logical()
    if suffix not in (".npy", ".npz"):
        raise Error(f"given {str(path)!r}, expected a .npy, .npz or .bin file")
    return read_numpy(path)


def read_numpy(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            if not isinstance(loaded, np.ndarray):
                return dict(loaded)
            # `convert` widens a type that NumPy's files lack, and names it in a second array.
            if file.peek(6).startswith(b"\x93NUMPY") and (name := np.load(file)).dtype.kind == "U":
                return loaded.astype(as_dtype(str(name)))
            # This is what `numpy.save` makes of bfloat16.
            return loaded.view(as_dtype("bfloat16")) if loaded.dtype == "V2" else loaded
    except _UNREADABLE as error:
        raise Error(f"{path} cannot be read as NumPy data: {error}") from None


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """The arrays that `[NAME=]FILE` arguments give for the inputs `names`."""
    arrays: dict[str, Array] = {}
    for argument in arguments:
        name = max((x for x in names if argument.startswith(f"{x}=")), key=len, default=None)
        path = Path(argument if name is None else argument[len(name) + 1 :])
        if name is None and "=" in argument and not path.exists():
            raise Error(f"given {argument!r}, expected a file, or NAME=FILE for one of {names}")
        found = _read(path)
        if isinstance(found, dict) and name is not None:
            if name not in found and len(found) != 1:
                raise Error(f"{path} holds {list(found)}, expected {name!r} or a single array")
            found = found[name if name in found else next(iter(found))]
        if not isinstance(found, dict):
            name = name or (names[0] if len(names) == 1 else path.stem)
            if name not in names:
                raise Error(f"{path}: say which of {names} it is, as NAME={path}")
            found = {name: found}
        if twice := arrays.keys() & found.keys():
            raise Error(f"{path} gives the input {min(twice)!r} a second time")
        arrays |= found
    return arrays


def write_outputs(path: str, arrays: Mapping[str, Any]) -> None:
    """As `numpy.savez`, for any names. NumPy's files lack bfloat16, so it is widened, exactly."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype("float32") if is_bfloat16(array.dtype) else array)
