"""One run of one operator as a dump has it, and what a mapping expects of it."""

import functools
import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from .._arrays import Array, DType, as_dtype, is_float
from ..binfile import StoredTensor
from .engine import FLOAT32, FLOAT64, Engine

_LARGE_BYTES = 256 << 10


class Unchecked(Exception):
    """Why an operator cannot be judged."""


@functools.cache
def limits(dtype: DType) -> tuple[float, float, float]:
    """A float type's epsilon, its largest number, and what may be lost near zero."""
    import ml_dtypes  # It is slow to import.

    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    # Only float16 has to keep its subnormal numbers, which are as large as many probabilities.
    tiny = info.smallest_subnormal if dtype == np.float16 else info.smallest_normal
    return float(info.eps), float(info.max), float(tiny)


def size(array: Array) -> Array:
    return np.abs(array.astype(FLOAT64))


@dataclass
class Expected:
    """An output, and how far from it honest rounding may take each element."""

    value: Array
    ulps: float = 0
    """In epsilons of the output's dtype, relative to the value. With 0 it is exact."""
    slack: Callable[[], Any] = float
    """Further absolute error, for terms that are larger than the result."""
    also: Callable[[Array], Any] | None = None
    """Which elements of an output are right too, where a device is free to choose."""
    is_stored: bool = False
    """Whether `value` is in the output's storage format."""


Outputs = list[Expected]
Mapping = Callable[["Recorded"], Outputs | Iterable[Outputs]]
"""It returns the outputs. If the file leaves a parameter out, it yields them for each reading."""


class Recorded:
    def __init__(
        self,
        type: str,
        params: Any,
        inputs: Sequence[StoredTensor],
        outputs: Sequence[StoredTensor],
        run: Engine,
    ) -> None:
        self.type, self.params, self.run = type, params, run
        self.inputs, self.outputs = inputs, outputs
        self.assumed: str | None = None
        """What the file does not record, and a verdict of wrong rests on."""
        self.used_defaults = False
        """Whether it has no parameter file, so that a mismatch proves nothing."""
        self.ambiguity: str | None = None
        """Why a match with one of the readings proves nothing."""

    @property
    def is_custom(self) -> bool:
        return isinstance(self.params, dict) and self.params.get("custom") is True

    def param(self, path: str, default: Any) -> Any:
        """`path` is such as `normParam.epsilon`. The value has to be of the default's kind."""
        if self.params is None:
            self.used_defaults = True
        found: Any = {} if self.params is None else self.params
        for key in path.split("."):
            if not isinstance(found, dict):
                raise Unchecked(f"op_param.json has {json.dumps(found)[:80]} in place of an object")
            if key not in found:
                if isinstance(default, type):
                    raise Unchecked(f"the dump does not record its parameter {path}")
                return default
            found = found[key]
        kind: Any = default if isinstance(default, type) else type(default)
        kinds: Any = {float: (int, float), bool: (int,)}.get(kind, (kind,))
        if not isinstance(found, kinds) or (kind is list and {*map(type, found)} - {int}):
            raise Unchecked(f"its {path} is {json.dumps(found)[:80]}, expected {kind.__name__}")
        return tuple(found) if kind is list else kind(found) if kind in (float, bool) else found

    def require(self, **usual: Any) -> None:
        """Other values of these parameters select forms that are not covered. `__` is a dot."""
        for key, value in usual.items():
            if (given := self.param(path := key.replace("__", "."), value)) != value:
                raise Unchecked(f"{self.type} with {path}={json.dumps(given)} is not covered")

    def ports(self, *names: object) -> dict[str, StoredTensor]:
        """The inputs by name. Whatever is not a name stands for one that this mode leaves out."""
        present = [name for name in names if isinstance(name, str)]
        if len(present) != len(self.inputs):
            given, expected = len(self.inputs), ", ".join(present) or "none"
            raise Unchecked(f"{given} inputs are recorded, but this form has {expected}")
        return dict(zip(present, self.inputs, strict=True))

    def arrays(self, *names: object) -> list[Any]:
        """As `ports`, read. One that is left out is `None`."""
        ports = self.ports(*names)
        return [self.read(ports[name]) if isinstance(name, str) else None for name in names]

    def output(self, index: int = 0) -> StoredTensor:
        if index >= len(self.outputs):
            raise Unchecked("its output is not recorded")
        return self.outputs[index]

    def identity(self, tensor: StoredTensor) -> Hashable:
        """The same for links to one file, if that is worth remembering."""
        is_large = math.prod(tensor.shape) * 2 >= _LARGE_BYTES
        return (tensor._record.identity, tensor.dtype, tensor.shape) if is_large else None

    def read(self, tensor: StoredTensor, shape: Sequence[int] | None = None) -> Array:
        """In its logical layout. `shape` is for a blocked tensor whose file lacks that."""
        if tensor.logical_shape == tensor.shape and not tensor.format.startswith("FRACTAL"):
            return self.run.kept("array", self.identity(tensor), lambda: tensor.array)
        if tensor.logical_shape is not None:
            return tensor.logical()
        if shape is None:
            raise Unchecked(f"the logical shape of its {tensor} is not recorded")
        if tensor.format == "FRACTAL_NZ" and len(tensor.shape) < 4:
            # PyTorch's tensors keep their logical shape when their bytes are blocked.
            *batch, rows, columns = tensor.shape
            blocks = tensor.array.reshape(math.prod(batch), columns // 16, rows, 16)
            return _native.to_logical(blocks, tensor.format, (len(blocks), rows, columns)).reshape(
                tensor.shape
            )
        return tensor.logical(shape)

    @functools.cached_property
    def _floats(self) -> list[DType]:
        dtypes = {as_dtype(tensor.dtype) for tensor in (*self.inputs, *self.outputs)}
        return sorted(filter(is_float, dtypes), key=lambda dtype: -limits(dtype)[0]) or [FLOAT64]

    @property
    def dtype(self) -> DType:
        """Its coarsest float type, in which it may keep what it has half computed."""
        return self._floats[0]

    @property
    def eps(self) -> float:
        return limits(self.dtype)[0]

    @property
    def fine(self) -> float:
        """The epsilon of the type that it accumulates in."""
        return min(self.eps, limits(FLOAT32)[0])

    def summing(self, count: int, terms: Any, total: Any) -> Any:
        """The error of adding `count` terms whose sizes come to `terms`, in any order.

        Roundings mostly cancel. The second part is for equal terms, whose roundings do not.
        """
        return self.fine * ((math.sqrt(count) + 1) * terms + count / 8 * total)
