"""A model's safetensors files."""

from pathlib import Path, PurePath
from typing import Any

import numpy as np

from .._arrays import Array, DType, as_dtype
from .._native import Error, UnsupportedError
from .files import ModelFiles, read_json

_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


class Weights:
    """Hands out each tensor in one dtype, and knows which were never asked for."""

    def __init__(self, files: ModelFiles, dtype: DType) -> None:
        self._model, self._dtype = files.name, dtype
        self._shard_of: dict[str, Any] = {}
        import safetensors

        for path in _shard_paths(files):
            try:
                shard = safetensors.safe_open(path, framework="numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise Error(f"cannot read {path}: {error}") from None
            names = shard.keys()  # type: ignore[no-untyped-call]
            self._shard_of.update(dict.fromkeys(names, shard))
        self._unused = set(self._shard_of)

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def take(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self:
            raise Error(f"the weights of {self._model} have no {name}")
        self._unused.discard(name)
        described = self._shard_of[name].get_slice(name)
        if described.get_dtype() not in _FLOAT_TYPES:
            raise UnsupportedError(
                f"{name} is {described.get_dtype()}; quantised weights are not implemented"
            )
        if (stored := tuple(described.get_shape())) != shape:
            raise Error(f"{name} has shape {stored}, but config.json implies {shape}")
        if described.get_dtype() == "BF16":
            as_dtype("bfloat16")  # safetensors expects NumPy to know the name.
        with np.errstate(over="ignore"):
            weight: Array = self._shard_of[name].get_tensor(name).astype(self._dtype, copy=False)
        return weight

    def refuse_unused(self) -> None:
        """A weight that nothing reads belongs to maths that we left out."""
        # Old checkpoints store the rotary frequencies, which follow from the configuration.
        if unused := sorted(name for name in self._unused if not name.endswith(".inv_freq")):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise UnsupportedError(
                f"{self._model} has weights that its config.json gives no use for: "
                f"{', '.join(unused[:3])}{more}"
            )


def _shard_paths(files: ModelFiles) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    index = files.find("model.safetensors.index.json")
    if not index:
        raise Error(f"{files.name} has neither model.safetensors nor model.safetensors.index.json")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise Error(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or PurePath(name).name != name:
            raise Error(f"{index} names the shard {name!r}, expected a file beside it")
    return [files.path(name) for name in sorted(set(weight_map.values()))]
