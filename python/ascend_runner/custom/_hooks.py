"""What the engine calls for a custom node. It checks all that the user's hooks return."""

from __future__ import annotations

import json
import operator
import reprlib
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from .._arrays import INT64, DType, as_contiguous
from .._native import Error
from ._lengths import NeedsLength, Unknown, stand_ins
from .specs import AtMost, Port, TensorSpec

# The dtype, the logical axes and the format.
Signature: TypeAlias = tuple[DType, tuple[Any, ...], str]

_PACKAGE = str(Path(__file__).parents[1])
_CACHED_REQUESTS = 64


class _Hooked(Protocol):
    """What is called of a `CustomOperator`."""

    def infer(self, inputs: list[Any], **attributes: Any) -> TensorSpec | Sequence[TensorSpec]: ...
    def _output_ports(self) -> list[Port]: ...
    def _check_data_dependent(self, outputs: Sequence[TensorSpec]) -> None: ...
    def _request(
        self, hooks: Hooks, device: str, inputs: list[Any], outputs: list[TensorSpec], attrs: str
    ) -> object: ...
    def _execute(self, *arguments: Any) -> None: ...


def describe(error: BaseException) -> tuple[str, bool]:
    """One line about what a hook raised, and whether it came from the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    # The frames hold views of the run's memory, and the run is about to hold the error.
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, Error) and not users:
        return str(error), False
    place = f" ({users[-1].filename}:{users[-1].lineno})" if users else ""
    return f"{type(error).__name__}: {error}{place}", True


def count(what: str, given: object) -> int:
    try:
        if 0 <= (number := operator.index(given)) < 1 << 64:  # type: ignore[arg-type]
            return number
    except TypeError:
        pass
    raise Error(f"{what} is {given!r}, expected an integer from 0 to 2**64 - 1")


def _fill(what: str, target: Any, given: object) -> None:
    """Unlike NumPy's assignment, this refuses to drop a fraction or to wrap."""
    names = target.dtype.names
    if names is None:
        try:
            values = given.tolist() if isinstance(given, np.ndarray | np.generic) else given
            target[...] = as_contiguous(values, target.dtype)
        except (Error, ValueError) as error:
            raise Error(f"{what}: {error}") from None
        return
    if isinstance(given, np.ndarray | np.void) and given.dtype == target.dtype:
        given = {name: given[name] for name in names}
    elif isinstance(given, tuple) and len(given) == len(names):
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, Mapping) or set(given) != set(names):
        raise Error(f"{what} is {reprlib.repr(given)}, expected the fields {list(names)}")
    for name in names:
        _fill(f"{what}'s field {name!r}", target[name], given[name])


def as_bytes(what: str, given: object, dtype: DType | None = None) -> bytes:
    """Bytes or an array as they are. With a structured `dtype`, a dict or tuple of its fields."""
    if dtype is not None:
        record = np.zeros((), dtype)
        _fill(what, record, given)
        return record.tobytes()
    if given is None or isinstance(given, bytes | bytearray | memoryview):
        return bytes(given or b"")
    if isinstance(given, np.ndarray | np.generic) and not given.dtype.hasobject:
        return given.tobytes()
    raise Error(f"{what} is {reprlib.repr(given)}, expected bytes or a NumPy array")


def depends_on_data(outputs: Sequence[TensorSpec]) -> bool:
    return any(dim is None or isinstance(dim, AtMost) for spec in outputs for dim in spec.shape)


def _known(length: object) -> int | str | None:
    if length is None or isinstance(length, AtMost):
        return None
    return length.name if isinstance(length, Unknown) else count("an output's length", length)


class Hooks:
    """Those of one node."""

    def __init__(
        self,
        operator: _Hooked,
        present: tuple[bool, ...],
        requests: dict[object, object],
        example: list[TensorSpec] | None = None,
    ) -> None:
        """`present` says which declared inputs the node has. `requests` is a cache that nodes may
        share. `example` is real inputs, to stand in for dynamic ones while the graph is built.
        """
        # The collector cannot see through the engine, so graphs, runners and runs own the operator.
        self.operator: _Hooked = weakref.proxy(operator)
        self.present, self._requests, self._example = present, requests, example
        self._deferred: list[str] | None = None

    def _spread(self, given: Sequence[Any]) -> list[Any]:
        remaining = iter(given)
        return [next(remaining) if is_present else None for is_present in self.present]

    def _inferred(self, inputs: Sequence[TensorSpec], attributes: str) -> list[TensorSpec]:
        result = self.operator.infer(self._spread(inputs), **json.loads(attributes))
        outputs = [result] if isinstance(result, TensorSpec) else result
        is_list = isinstance(outputs, list | tuple) and len(outputs) > 0
        if not is_list or not all(isinstance(spec, TensorSpec) for spec in outputs):
            raise Error(f"infer gave {reprlib.repr(result)}, expected a TensorSpec for each output")
        ports = self.operator._output_ports() or [Port(str(n)) for n in range(len(outputs))]
        if len(outputs) != len(ports):
            raise Error(f"infer gave {len(outputs)} outputs, expected {len(ports)}")
        for port, spec in zip(ports, outputs, strict=True):
            port.check_dtype("output", spec.dtype)
        outputs = [
            TensorSpec(spec.shape, spec.dtype, port.format or spec.format)
            for port, spec in zip(ports, outputs, strict=True)
        ]
        deferred = [spec.dtype.name for spec in outputs] if depends_on_data(outputs) else []
        if deferred:
            self.operator._check_data_dependent(outputs)
        if self._deferred is None:
            self._deferred = deferred
        if deferred != self._deferred:
            raise Error(
                f"the outputs whose shapes the kernel decides were {self._deferred} when the graph "
                f"was built, but infer now makes them {deferred}"
            )
        return outputs

    def outputs(self, given: Sequence[Signature], attributes: str) -> tuple[list[Signature], bool]:
        """The results as far as they are known, and whether the kernel decides their shapes."""

        def inputs(stand_in: Callable[[str | None], object]) -> list[TensorSpec]:
            return [
                TensorSpec([n if isinstance(n, int) else stand_in(n) for n in dims], dtype, format)
                for dtype, dims, format in given
            ]

        def described(inputs: list[TensorSpec], are_real: bool) -> tuple[list[Signature], bool]:
            outputs = self._inferred(inputs, attributes)
            known = _known if are_real else lambda _: None
            signatures = [(y.dtype, tuple(map(known, y.shape)), y.format) for y in outputs]
            return signatures, depends_on_data(outputs)

        lengths = [n for _, dims, _ in given for n in dims]
        if all(isinstance(n, int) for n in lengths):
            return described(inputs(Unknown), True)
        if self._example is not None:
            return described(self._example, False)
        with suppress(NeedsLength, Exception):
            return described(inputs(Unknown), True)
        failures = []
        for length in stand_ins(n for n in lengths if isinstance(n, int)):
            try:
                return described(inputs(lambda _: length), False)  # noqa: B023
            except Exception as error:
                failures.append(error)
        raise failures[0]

    def kinds_of(self, inputs: Sequence[TensorSpec], attributes: str) -> object:
        """All that a graph fixes about the outputs. If `infer` fails, building one will say why."""
        with suppress(Exception):
            outputs = self._inferred(inputs, attributes)
            return depends_on_data(outputs), *((y.dtype, y.ndim, y.format) for y in outputs)
        return None

    def infer(self, given: Sequence[Signature], attributes: str) -> list[Signature]:
        """The node's own outputs, which are shapes if a second node collects the results."""
        outputs, is_deferred = self.outputs(given, attributes)
        return [(INT64, (len(dims),), "ND") for _, dims, _ in outputs] if is_deferred else outputs

    def request(self, device: str, given: Sequence[Signature], attributes: str) -> object:
        """What to launch for these inputs, or None. Nodes and plans with equal inputs share it."""
        key = (device, tuple(given), attributes)
        # The graph's own inference has just checked these inputs against this node.
        if (request := self._requests.get(key)) is not None:
            return request
        inputs = [TensorSpec(dims, dtype, format) for dtype, dims, format in given]
        outputs = self._inferred(inputs, attributes)
        if not depends_on_data(outputs):
            outputs = [TensorSpec([*map(int, y.shape)], y.dtype, y.format) for y in outputs]
            if not any(spec.size for spec in outputs):
                return None
        request = self.operator._request(self, device, self._spread(inputs), outputs, attributes)
        if len(self._requests) >= _CACHED_REQUESTS:
            self._requests.clear()
        self._requests[key] = request
        return request

    def execute(self, views: list[Any], tiling: object, attributes: str, outputs: int) -> None:
        """`views` are the inputs that are present, the outputs, and any workspace."""
        first = sum(self.present)
        workspace = views[first + outputs :]
        self.operator._execute(
            self._spread(views[:first]),
            views[first : first + outputs],
            workspace[0] if workspace else np.empty(0, np.uint8),
            tiling,
            json.loads(attributes),
        )
