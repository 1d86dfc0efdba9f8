"""Operators that are written in Python."""

from __future__ import annotations

import json
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._arrays import Array, as_dtype
from .._native import Error
from ._hooks import Hooks, as_bytes, count
from .base import CustomOperator
from .specs import TensorSpec


class Operator(CustomOperator):
    """Subclass this, write `execute`, and override what else you need.

    The other hooks run at setup. They get lists of `TensorSpec`, with `None` for an absent input,
    and must give equal answers for equal arguments. Keyword arguments of a call reach every hook.
    """

    tiling_dtype: DTypeLike | None = None
    """A structured dtype, so that `tiling` can give a dict and `execute` gets a record."""
    max_tiling_size: int | None = None

    def workspace_size(
        self, inputs: list[Any], outputs: list[TensorSpec], **attributes: Any
    ) -> int:
        """Bytes of scratch memory."""
        return 0

    def tiling(self, inputs: list[Any], outputs: list[TensorSpec], **attributes: Any) -> Any:
        """Launch parameters that follow from the shapes: bytes, an array, or a record's fields."""
        return None

    def execute(
        self,
        inputs: list[Any],
        outputs: list[Array],
        workspace: Array,
        tiling: Any,
        **attributes: Any,
    ) -> None:
        """Fill `outputs`. The arrays are views in the stored shapes, valid during this call."""
        raise NotImplementedError

    def _execute(self, *arguments: Any) -> None:
        *tensors, attributes = arguments
        result = self.execute(*tensors, **attributes)  # type: ignore[func-returns-value]
        if result is not None and not any(result is output for output in tensors[1]):
            raise Error(
                f"execute returned a {type(result).__name__}; it has to write into its outputs, "
                "as in outputs[0][...] = result"
            )

    def _request(
        self, hooks: Hooks, device: str, inputs: list[Any], outputs: list[TensorSpec], attrs: str
    ) -> object:
        if type(self).execute is Operator.execute:
            raise Error(f"{type(self).__name__} does not define execute")
        dtype = None if self.tiling_dtype is None else as_dtype(self.tiling_dtype)
        data = as_bytes("its tiling", self.tiling(inputs, outputs, **json.loads(attrs)), dtype)
        tiling = data if dtype is None else np.frombuffer(data, dtype)[0]
        size, maximum = (
            self.workspace_size(inputs, outputs, **json.loads(attrs)),
            self.max_tiling_size,
        )
        return SimpleNamespace(
            execute=lambda views: hooks.execute(views, tiling, attrs, len(outputs)),
            workspace_size=count("its workspace size", size),
            data=data,
            max_tiling_size=None if maximum is None else count("max_tiling_size", maximum),
        )
