"""One operator with all that it needs to run again elsewhere."""

from __future__ import annotations

import json
import pkgutil
import tempfile
from dataclasses import dataclass
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .._arrays import Array, as_dtype
from .._graph.graph import Graph
from .._graph.value import Value
from .._native import Error
from .._run.runner import Runner
from ..custom import CustomOperator
from ..custom.specs import as_ports
from .judging import ReplayedOperator

_RECORD = "operator.json"
_SCRIPT = '''\
"""Run the operator in this folder: python reproduce.py [DEVICE [MODULE:CUSTOM_OPERATOR]]"""

import sys
from pathlib import Path

import ascend_runner as ar

sys.path.append(".")
try:
    ar.Reproducer.load(Path(__file__).parent).run(*sys.argv[1:])
except ar.Error as error:
    sys.exit(str(error))
print("The operator ran.")
'''


@dataclass(frozen=True)
class Reproducer:
    """An operator whose setup failed, as `error.reproducer` offers it. It holds no tensor data.

    One from `Replay.reproducer` does, and can `check` a device against them.
    """

    record: dict[str, Any]
    """The operator, its parameters, its inputs' types, the device and the error."""

    _script = _SCRIPT
    _version: ClassVar[int] = 1
    """The record's. Each subclass is a kind of reproducer with a version of its own."""

    @classmethod
    def _in_folder(cls, folder: Path, record: dict[str, Any]) -> Reproducer:
        return cls(record)

    def _save_files(self, folder: Path) -> None:
        (folder / "reproduce.py").write_text(self._script, encoding="utf-8")

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `operator.json` and `reproduce.py` into a new or empty folder."""
        folder = Path(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise Error(f"cannot write a reproducer into {folder}: it is not empty")
            # The folder itself stays, since it may be somebody's working directory.
            with tempfile.TemporaryDirectory(".partial", ".", folder) as name:
                self._save_files(written := Path(name))
                (written / _RECORD).write_text(json.dumps(self.record, indent=1), encoding="utf-8")
                for item in sorted(written.iterdir()):
                    item.rename(folder / item.name)
        except OSError as error:
            raise Error(f"cannot write a reproducer into {folder}: {error}") from None

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Reproducer:
        path = Path(folder) / _RECORD
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise Error(f"cannot read {path}: {error}") from None
        version = record.get("version") if isinstance(record, dict) else None
        import_module(".emitted", __package__)  # It defines the other kinds.
        kinds: list[type[Reproducer]] = [Reproducer, *Reproducer.__subclasses__()]
        for kind in kinds:
            if version == kind._version:
                return kind._in_folder(Path(folder), record)
        raise Error(f"cannot read {path}: its version is {version!r}, expected 1, 2 or 3")

    def run(
        self, device: str | None = None, operator: CustomOperator | str | None = None
    ) -> list[Array]:
        """Run it on zeros, by default on the device where it failed.

        A custom operator's code is not recorded, so pass it, or name it as `module:attribute`.
        """
        try:
            graph, inputs = self._graph(operator)
            device = device or self.record["device"]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise Error(f"the reproducer's record is damaged: {error!r}") from None
        return list(Runner(graph, device, optimize=False)(inputs).values())

    def check(
        self, device: str = "cpu", operator: CustomOperator | str | None = None
    ) -> ReplayedOperator:
        raise Error("this reproducer holds no tensors to judge an output by; use run")

    def _graph(self, operator: CustomOperator | str | None) -> tuple[Graph, dict[str, Array]]:
        graph, arrays, values = Graph("Reproducer"), {}, []
        for name, length in self.record["dims"]:
            graph.input(f"length of {name}", (name, 0), bool)
            arrays[f"length of {name}"] = np.zeros((length, 0), bool)
        for index, described in enumerate(self.record["inputs"]):
            name, zeros = (
                f"input {index}",
                np.zeros(described["shape"], as_dtype(described["dtype"])),
            )
            if described["variable"]:
                value = graph.variable(name, zeros)
            else:
                value, arrays[name] = graph.input(name, zeros.shape, zeros.dtype), zeros
            values.append(value)
        params = dict(self.record["operator"])
        if (op := params.pop("op")) == "Custom":
            results = _apply_custom(graph, operator, values, **params)
        elif op == "TransData":
            results = [graph._in_format(values[0], params[end]) for end in ("source", "target")]
        else:
            results = graph._apply(op, values, **params)
        for index, result in enumerate(results):
            graph.output(f"output {index}", result)
        return graph, arrays


def custom_operator(name: str, operator: object) -> CustomOperator:
    if isinstance(operator, str):
        try:
            operator = pkgutil.resolve_name(operator)
        except (ImportError, AttributeError, ValueError) as error:
            raise Error(f"cannot import {operator}: {error}") from None
    if not isinstance(operator, CustomOperator):
        raise Error(f"{name} is a custom operator; give it as operator, or as module:attribute")
    return operator


def _apply_custom(
    graph: Graph,
    operator: object,
    values: list[Value],
    name: str,
    positions: list[int],
    attributes: dict[str, Any],
) -> list[Value]:
    operator = custom_operator(name, operator)
    given = dict(zip(positions, values, strict=True))
    ports = as_ports("input", operator.inputs or map(str, range(max(positions, default=-1) + 1)))
    matched = [(p, given.get(at) if p.value is None else p.value) for at, p in enumerate(ports)]
    return operator._add_to(graph, matched, json.dumps(attributes))


def offer(error: Error, fields: str) -> None:
    """The engine calls this for an operator that it could not set up."""
    error.reproducer = Reproducer(
        {"version": Reproducer._version, **json.loads(fields), "error": str(error)}
    )
    error.add_note(
        "error.reproducer.save(folder) writes a bundle that replays this operator alone."
    )
