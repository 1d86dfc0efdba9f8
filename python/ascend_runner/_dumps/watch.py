"""Watching runs for faults and overflows, and dumping only what led to one."""

import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from .. import _native
from .._native import Error
from .write import finishing, listed, one_of

_OPERATORS = 64
_HISTORY_BYTES = 256 << 20
_MAX_DUMPS = 8


@dataclass(frozen=True)
class Incident:
    """What a watch has caught."""

    kind: Literal["overflow", "nan", "fault"]
    op: str | None
    """The operator's name in the dump, unless the device named none or the dump failed."""
    message: str


class Watch:
    """What a watch has found so far. A run's incident is here once the run has ended."""

    def __init__(self, path: str | PathLike[str], options: str) -> None:
        self._native = _native.Watch(path, options)
        self.path = Path(path)

    @property
    def incidents(self) -> list[Incident]:
        """The first `max_dumps`."""
        return [Incident(**fields) for fields in json.loads(self._native.incidents())[0]]

    @property
    def count(self) -> int:
        """How many there were, dumped or not."""
        return int(json.loads(self._native.incidents())[1])


class FlightRecorder(Watch):
    """A watch that holds the last operators' tensors."""

    def write(self) -> int:
        """Dump the operators that are held and not on disk yet, and say how many those were."""
        return self._native.write()


AnyWatch = TypeVar("AnyWatch", bound=Watch)


@contextmanager
def _watching(
    kind: type[AnyWatch],
    path: str | PathLike[str],
    trigger: str,
    ignore: Any = None,
    raises: bool = False,
    **limits: Any,
) -> Iterator[AnyWatch]:
    for name, limit in limits.items():
        if not isinstance(limit, Integral) or not 0 < int(limit) < 2**63:
            raise Error(f"{name}: given {limit!r}, expected an integer above 0")
    options = {
        "trigger": trigger,
        "ignore": [name.strip() for name in listed("ignore", ignore, str, "'Mask'")],
        "raises": raises,
        "operators": int(limits.get("operators", 0)),
        "history_bytes": int(limits.get("max_bytes", 0)),
        "max_dumps": int(limits["max_dumps"]),
    }
    watch = kind(path, json.dumps(options))
    with finishing(lambda _: watch._native.finish()):
        yield watch


def watch_overflow(
    path: str | PathLike[str],
    *,
    action: Literal["raise", "continue"] = "raise",
    ignore: str | Iterable[str] | None = None,
    max_dumps: int = _MAX_DUMPS,
) -> AbstractContextManager[Watch]:
    """Dump each run's first operator that makes NaN or infinity of inputs that hold none.

    If there is none, but the run's outputs hold such values, the input or weight that they came
    from is named. Operators and scopes whose names start with one of `ignore` are exempt.
    """
    raises = one_of("action", action, ("raise", "continue")) == "raise"
    return _watching(Watch, path, "overflow", ignore, raises, max_dumps=max_dumps)


def dump_faults(
    path: str | PathLike[str], *, max_dumps: int = _MAX_DUMPS
) -> AbstractContextManager[Watch]:
    """When a task fails, dump its operator's inputs, parameters and tiling, and its own inputs."""
    history = {"operators": _OPERATORS, "max_bytes": _HISTORY_BYTES}
    return _watching(Watch, path, "fault", None, False, max_dumps=max_dumps, **history)


def flight_recorder(
    path: str | PathLike[str],
    *,
    operators: int = _OPERATORS,
    max_bytes: int = _HISTORY_BYTES,
    ignore: str | Iterable[str] | None = None,
    max_dumps: int = _MAX_DUMPS,
) -> AbstractContextManager[FlightRecorder]:
    """Keep the last operators' tensors in memory, and dump them on a fault, a NaN or `write()`."""
    limits = {"operators": operators, "max_bytes": max_bytes, "max_dumps": max_dumps}
    return _watching(FlightRecorder, path, "fault_or_nan", ignore, False, **limits)
