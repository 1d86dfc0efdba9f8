"""Dumping operators' tensors as an msprobe tree, or as GE's files."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path
from types import UnionType
from typing import Any

from . import _native
from ._native import Error

FORMATS = ("msprobe", "ge")
PORTS = ("both", "inputs", "outputs")
CONTENTS = ("tensors", "statistics", "descriptors")


@dataclass
class Dump:
    """What a dump holds. The figures are filled in when its block ends."""

    path: Path
    runs: int = 0
    tensors: int = 0
    bytes: int = 0
    """Tensor data written, not counting hard links."""
    peak_staging_bytes: int = 0


def _listed(name: str, given: Any, kinds: type | UnionType, example: str) -> list[Any]:
    """One item or several. An empty list would select nothing, so it is refused."""
    if given is None:
        return []
    items = [given] if isinstance(given, kinds) or not isinstance(given, Iterable) else list(given)
    is_empty = not items or any(
        x == "" or x == range(0) for x in items if isinstance(x, str | range)
    )
    if is_empty or not all(isinstance(item, kinds) for item in items):
        raise Error(f"{name}: given {given!r}, expected such as {example}")
    return items


def _step_ranges(steps: Any) -> list[dict[str, int]]:
    ranges = []
    for item in _listed("steps", steps, Integral | range, "3 or range(2, 5)"):
        for run in item if isinstance(item, range) and item.step != 1 else [item]:
            start, end = (run.start, run.stop) if isinstance(run, range) else (run, run + 1)
            if not 0 <= start < end <= 2**63:
                raise Error(f"steps: given {steps!r}, expected numbers from 0")
            ranges.append({"start": int(start), "end": int(end)})
    return ranges


def _one_of(name: str, given: str, choices: tuple[str, ...]) -> str:
    if given not in choices:
        raise Error(f"{name}: given {given!r}, expected one of {', '.join(choices)}")
    return given


@contextmanager
def dump(
    path: str | PathLike[str],
    *,
    format: str = "msprobe",
    ids: str | Iterable[str] | None = None,
    names: str | Iterable[str] | None = None,
    paths: str | Iterable[str] | None = None,
    children: bool = True,
    steps: int | range | Iterable[int | range] | None = None,
    devices: int | Iterable[int] | None = None,
    ports: str = "both",
    content: str = "tensors",
    max_bytes: int = 100 << 30,
    reserve_bytes: int | None = None,
    staging_bytes: int = 64 << 20,
) -> Iterator[Dump]:
    """Dump the runs that the process launches inside the block, from any thread.

    By default that is every tensor of every operator; `docs/dumps.md` describes the choices. Every
    file is complete when the block ends. A failure to write, and a choice that took nothing, raise.
    """
    folders = _listed("paths", paths, str, "'0_Block/1_Mlp'")
    selection = {
        "ids": [x.strip() for x in _listed("ids", ids, str, "'0_1'")],
        "names": [x.strip() for x in _listed("names", names, str, "'Linear'")],
        # `compare` and `ls` print a step in front.
        "paths": [re.sub(r"^(\d+_\d+/)?\d+/", "", x.strip().strip("/")) for x in folders],
        "children": bool(children),
        "steps": _step_ranges(steps),
        "devices": [int(x) for x in _listed("devices", devices, Integral, "0")],
        "inputs": _one_of("ports", ports, PORTS) != "outputs",
        "outputs": ports != "inputs",
        "content": _one_of("content", content, CONTENTS),
        "as_ge": _one_of("format", format, FORMATS) == "ge",
    }
    root = path
    if format == "ge":
        if content != "tensors":
            raise Error(f"content: given {content!r}, but GE's format holds only tensors")
        if isinstance(path, str | PathLike) and fspath(path):
            root = Path(path, time.strftime("%Y%m%d%H%M%S"))
    session = _native.Dump(root, json.dumps(selection), staging_bytes, max_bytes, reserve_bytes)
    result = Dump(Path(path))

    def finish(cut_by: str | None = None) -> None:
        figures = session.finish(cut_by)
        result.runs, result.tensors, result.bytes, result.peak_staging_bytes = figures

    try:
        yield result
    except BaseException as raised:
        try:
            is_exit = isinstance(raised, SystemExit) and not raised.code
            finish(None if is_exit else f"the program raised {type(raised).__name__}")
        except Error as failure:
            if str(failure) != str(raised):
                raised.add_note(str(failure))
        raise
    finish()
