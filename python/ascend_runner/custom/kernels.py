"""Compiled kernels."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from .. import _native
from .._arrays import as_dtype
from .._native import Error, UnsupportedError
from ._hooks import Hooks, as_bytes, count, depends_on_data
from .base import CustomOperator
from .specs import AtMost, Port, TensorSpec, as_ports, check_name

Binaries: TypeAlias = str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]]
Infer: TypeAlias = Callable[..., TensorSpec | Sequence[TensorSpec]]


def include_dir() -> Path:
    """The folder of `ascend_runner.h`, for a compiler's `-I`."""
    return Path(__file__).parents[1] / "include"


@dataclass(frozen=True)
class Tiling:
    """What a tiling function decides for one set of shapes."""

    block_dim: int = 1
    data: Any = None
    """Bytes or an array. With a `tiling_dtype`, a dict or tuple of its fields."""
    _: KW_ONLY
    key: int | None = None
    """Selects the variant `<entry>_<key>`."""
    workspaces: Sequence[int] = ()
    """The bytes of each."""
    zero_outputs: Sequence[int] = ()
    """The outputs that are cleared first, because the kernel accumulates into them."""


class _Compiled(CustomOperator):
    def __init__(
        self,
        binary: Binaries,
        entry: str,
        name: str | None,
        ports: tuple[Sequence[Port | str], Sequence[Port | str]],
        infer: Infer | None,
    ) -> None:
        if not isinstance(entry, str) or not (entry.isascii() and entry.isidentifier()):
            raise Error(f"entry: given {entry!r}, expected the name of a C function")
        self.entry = entry
        self.name = check_name("name", name or entry[:100])
        self.inputs, self.outputs = as_ports("input", ports[0]), as_ports("output", ports[1])
        if not self.outputs:
            raise Error(f"{self.name}: given no outputs, expected at least one")
        self._infer = infer
        self._binaries = {}
        paths = binary if isinstance(binary, Mapping) else {"cpu": binary, "npu": binary}
        for device, path in paths.items():
            if device not in ("cpu", "npu") or not isinstance(path, str | os.PathLike):
                expected = 'a path, or a dict of paths with the keys "cpu" and "npu"'
                raise Error(f"{self.name}: given the binary {binary!r}, expected {expected}")
            self._binaries[device] = _native.Binary(Path(path).expanduser().absolute())

    def infer(self, inputs: list[Any], **attributes: Any) -> TensorSpec | Sequence[TensorSpec]:
        return self._infer(inputs, **attributes) if self._infer else super().infer(inputs)

    def _binary_for(self, device: str) -> _native.Binary:
        if device not in self._binaries:
            raise UnsupportedError(
                f"it has a binary for {[*self._binaries]}, but none for {device}"
            )
        return self._binaries[device]


class TiledKernel(_Compiled):
    """A kernel that runs once per block, as Ascend C's do.

    `tiling(inputs, outputs, **attributes)` gives a `Tiling`, and `infer(inputs, **attributes)` the
    outputs. Both get lists of `TensorSpec`, and must give equal answers for equal arguments.
    `binary` is one path, or one for each of "cpu" and "npu".
    """

    def __init__(
        self,
        binary: Binaries,
        entry: str,
        tiling: Callable[..., Tiling],
        *,
        inputs: Sequence[Port | str],
        outputs: Sequence[Port | str] = ("y",),
        infer: Infer | None = None,
        name: str | None = None,
        tiling_dtype: DTypeLike | None = None,
        max_tiling_size: int | None = None,
    ) -> None:
        super().__init__(binary, entry, name, (inputs, outputs), infer)
        if not callable(tiling):
            raise Error(f"{self.name}: given the tiling {tiling!r}, expected a function")
        self._tiling = tiling
        self._tiling_dtype = None if tiling_dtype is None else as_dtype(tiling_dtype)
        self._maximum = (
            None if max_tiling_size is None else count("max_tiling_size", max_tiling_size)
        )

    def _request(
        self, hooks: Hooks, device: str, inputs: list[Any], outputs: list[TensorSpec], attrs: str
    ) -> object:
        tiling = self._tiling(inputs, outputs, **json.loads(attrs))
        if not isinstance(tiling, Tiling):
            raise Error(f"its tiling function gave a {type(tiling).__name__}, expected a Tiling")
        return SimpleNamespace(
            binary=self._binary_for(device),
            entry=self.entry,
            block_dim=count("its block dim", tiling.block_dim),
            data=as_bytes("its tiling data", tiling.data, self._tiling_dtype),
            key=None if tiling.key is None else count("its tiling key", tiling.key),
            workspaces=[count("a workspace's size", size) for size in tiling.workspaces],
            cleared_outputs=[count("an output to clear", index) for index in tiling.zero_outputs],
            max_tiling_size=self._maximum,
        )


def _promise(length: object) -> tuple[int | None, bool]:
    if isinstance(length, AtMost):
        return count("an output's bound", length.bound), False
    return (None, False) if length is None else (count("an output's length", length), True)


class AICpuKernel(_Compiled):
    """A kernel that runs once, and reads its shapes from ext-info.

    `infer` may leave an output's axis to the kernel, as `AtMost(n)` or with no bound as `None`.
    `private_data` is bytes or an array, or a function of `(inputs, **attributes)` that gives such.
    """

    def __init__(
        self,
        binary: Binaries,
        entry: str,
        *,
        inputs: Sequence[Port | str],
        outputs: Sequence[Port | str] = ("y",),
        infer: Infer | None = None,
        name: str | None = None,
        form: Literal["library", "descriptor"] = "library",
        private_data: Any = None,
    ) -> None:
        super().__init__(binary, entry, name, (inputs, outputs), infer)
        if form not in ("library", "descriptor"):
            raise Error(f'{self.name}: given the form {form!r}, expected "library" or "descriptor"')
        self.form = form
        is_function = callable(private_data)
        self._private = private_data if is_function else as_bytes("private_data", private_data)

    def _check_data_dependent(self, outputs: Sequence[TensorSpec]) -> None:
        if any(spec.format != "ND" for spec in outputs):
            raise UnsupportedError("outputs whose shapes depend on data must all be ND")

    def _request(
        self, hooks: Hooks, device: str, inputs: list[Any], outputs: list[TensorSpec], attrs: str
    ) -> object:
        attributes, private = json.loads(attrs), self._private
        if callable(private):
            private = as_bytes("its private data", private(inputs, **attributes))
        elif attributes and not self._infer:
            raise Error("nothing reads its attributes; a private_data function can pass them on")
        promises = [(spec.dtype, [*map(_promise, spec.shape)]) for spec in outputs]
        return SimpleNamespace(
            binary=self._binary_for(device),
            entry=self.entry,
            name=self.name,
            has_descriptor=self.form == "descriptor",
            private_data=private,
            promises=promises if depends_on_data(outputs) else None,
        )
