"""One call of a PyTorch dump, with its arguments."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._arrays import Array, as_dtype
from ..._dumps.binfile import StoredTensor
from ..engine import Engine
from ..expected import NotCovered, Part, Reading
from ..recorded import Recorded
from ..table import MAPPINGS

Dialect = Callable[..., Any]
"""Takes a `Call` and then that call's own arguments, and gives a reading or yields several."""
_AUTOCAST = re.compile(r"\w+\.(linear|_*matmul_*|(b|add|baddb)?mm|conv\w+|einsum)")


def mapped(value: Any, change: Callable[[Any], Any], kind: type = StoredTensor) -> Any:
    """The arguments, with `change` applied to each of that kind."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return type(value)(mapped(x, change, kind) for x in value)
    if isinstance(value, dict):
        return {key: mapped(x, change, kind) for key, x in value.items()}
    return value


def found_in(value: Any, kind: type = StoredTensor) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append, kind)
    return found


def is_empty(tensor: StoredTensor) -> bool:
    """msprobe saves no file for such a one."""
    return not math.prod(tensor.shape)


class Call(Recorded):
    def __init__(
        self,
        name: str,
        arguments: tuple[list[Any], dict[str, Any]],
        outputs: dict[int, StoredTensor],
        run: Engine,
    ) -> None:
        """`name` is such as `Functional.linear`. `outputs` are by their places in its result."""
        self.args, self.kwargs = arguments
        self.results = {place: x for place, x in outputs.items() if not is_empty(x)}
        inputs = [x for x in found_in(arguments) if not is_empty(x)]
        super().__init__(name, {}, inputs, list(self.results.values()), run)
        self.gradients: list[Any] | None = None
        """Those of its outputs, if the record is of its backward pass."""

    @property
    def is_autocast(self) -> bool:
        """Whether it is a product whose operands were rounded after the dump had recorded them."""
        is_product = _AUTOCAST.fullmatch(self.type) and self.gradients is None
        return bool(is_product) and len({x.dtype for x in (*self.inputs, *self.outputs)}) > 1

    def read(self, tensor: StoredTensor, shape: Sequence[int] | None = None) -> Array:
        if is_empty(tensor):
            return np.empty(tensor.shape, as_dtype(tensor.dtype))
        return super().read(tensor, shape)

    def optional(self, tensor: StoredTensor | None) -> Any:
        return None if tensor is None else self.read(tensor)

    def as_ours(self, type: str, params: Any, *inputs: StoredTensor) -> Any:
        """What our operator of that type gives."""
        ours = Recorded(type, params, inputs, self.outputs, self.run)
        ours.dtype = self.dtype
        return MAPPINGS[f"{type}Operation"](ours)

    def through(self, dialect: Dialect) -> Iterable[Reading]:
        """An argument that the dialect lacks makes the call not covered, unless it is None."""
        signature = inspect.signature(dialect)
        named = {k: x for k, x in self.kwargs.items() if x is not None or k in signature.parameters}
        try:
            bound = signature.bind(self, *self.args, **named)
        except TypeError as why:
            raise NotCovered(f"this form of {self.type} is not covered: {why}") from None
        found = dialect(*bound.args, **bound.kwargs)
        return [found] if isinstance(found, Reading) else found

    def only(self, **given: tuple[Any, Any]) -> None:
        """Each is an argument, and the one value of it that is covered."""
        for name, (value, usual) in given.items():
            if value != usual:
                raise NotCovered(f"{self.type} with {name}={value} is not covered")

    def of_recorded(self, reading: Reading) -> Reading:
        """Without the outputs that the dump has no tensor for."""
        places = list(self.results)
        if max(places, default=0) >= len(reading.shapes):
            raise NotCovered(
                f"it has more than the {len(reading.shapes)} outputs of its usual form"
            )
        parts = (
            replace(x, output=places.index(x.output)) for x in reading.parts if x.output in places
        )
        shapes, grids = (
            [x[at] for at in places] for x in (reading.shapes, reading.grids or reading.shapes)
        )
        return Reading(shapes, parts, grids)

    def unspecified(self, place: int) -> Part:
        """An output that means nothing in this form."""
        tensor = self.results.get(place)
        return Part.whole(np.empty(0) if tensor is None else self.read(tensor), output=place)
