"""How an operator declares its tensors, and how its hooks are told of them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _native
from .._arrays import DType, as_contiguous, as_dtype
from .._native import Error


def check_name(kind: str, name: object) -> str:
    """Names become parts of paths in dumps."""
    if not isinstance(name, str) or not re.fullmatch(r"\w{1,100}", name, re.ASCII):
        raise Error(f"{kind}: given {name!r}, expected 1 to 100 letters, digits or underscores")
    return name


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output of an operator. Where only the name matters, that will do."""

    name: str
    dtype: DTypeLike | list[DTypeLike] | None = None
    """What it takes or gives: one dtype, a list of them, or any."""
    _: KW_ONLY
    format: str | None = None
    """How the kernel wants it stored, such as `FRACTAL_NZ`. Tensors are converted as needed."""
    optional: bool = False
    """An input that may be `None` or left out, and then takes no slot."""
    value: ArrayLike | None = None
    """Makes it a constant input, which callers leave out. It is copied."""

    def __post_init__(self) -> None:
        if self.value is not None:
            array = as_contiguous(self.value, next(iter(self.dtypes), None))
            object.__setattr__(self, "value", _native.tensor(array).numpy())

    @property
    def dtypes(self) -> list[DType]:
        if self.dtype is None:
            return []
        return [as_dtype(d) for d in (self.dtype if isinstance(self.dtype, list) else [self.dtype])]

    def check_dtype(self, kind: str, dtype: DType) -> None:
        if self.dtypes and dtype not in self.dtypes:
            expected = " or ".join(map(str, self.dtypes))
            raise Error(f"{kind} {self.name!r} is {dtype}, expected {expected}")


def as_ports(kind: str, given: Iterable[Port | str] | Port | str) -> list[Port]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    ports = [port if isinstance(port, Port) else Port(port) for port in listed]
    for port in ports:
        check_name(f"the name of an {kind}", port.name)
        if kind == "output" and (port.optional or port.value is not None):
            raise Error(f"output {port.name!r} cannot be optional or constant")
    return ports


@dataclass(frozen=True)
class AtMost:
    """The length of an output's axis that an AI CPU kernel decides, up to this bound."""

    bound: int


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor without its contents."""

    shape: tuple[Any, ...]
    """The logical shape, whatever the format."""
    dtype: DType
    format: str

    def __init__(self, shape: Sequence[Any] | int, dtype: DTypeLike, format: str = "ND") -> None:
        object.__setattr__(self, "shape", tuple(shape) if np.iterable(shape) else (shape,))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "format", str(format).upper())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of logical elements."""
        size: int = math.prod(self.shape)
        return size

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """With the format's blocks and padding."""
        return tuple(_native.stored_shape(self.dtype, self.shape, self.format))

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize
