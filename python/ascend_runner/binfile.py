"""Single tensors as BinFiles, the `.bin` files of ATB dumps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array
from ._native import Tensor


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor as it lay on the device."""

    array: Array
    """In the stored shape."""
    format: str
    """Such as `ND` or `FRACTAL_NZ`."""
    logical_shape: tuple[int, ...] | None = None
    """The shape before blocking and padding, if the file has it."""

    def logical(self, shape: Sequence[int] | None = None) -> Array:
        """Undo a blocked format. If the logical shape is neither given nor known, padding stays."""
        return _native.to_logical(
            self.array, self.format, self.logical_shape if shape is None else shape
        )


def save(
    path: str | PathLike[str], value: ArrayLike | Tensor | StoredTensor, format: str | None = None
) -> None:
    """Write one tensor. The file appears whole or not at all, and replaces any old one.

    `format` declares how `value` is already laid out. It defaults to the tensor's own, or `ND`.
    """
    if format is None:
        format = value.format if isinstance(value, Tensor | StoredTensor) else "ND"
    _native.save(path, value.array if isinstance(value, StoredTensor) else value, format)


def load(path: str | PathLike[str]) -> StoredTensor:
    array, format, shape = _native.load(path)
    return StoredTensor(array, format, None if shape is None else tuple(shape))
