"""Replaying a whole dump, and reporting on it."""

import json
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from typing import Any, TextIO

from .._native import Error
from ..reports import files, text
from ..stored_dump import DumpedOperator, StoredDump, open_dump
from .emitted import DumpedReproducer
from .engine import Engine
from .judging import ReplayedOperator, ReplayedTensor, verdict

_VERDICTS = ("ok", "wrong", "unchecked")
_FIGURES = ["type", "error", "wrong_elements", "where", "worst_index"]
_FIGURES += ["worst_recorded", "worst_expected", "worst_allowed"]
_COLUMNS = ["name", "verdict", "reason", *_FIGURES]
# One reads and computes while the other is in Python. The kernels use every core either way.
_THREADS = 2


def _row(tensor: ReplayedTensor) -> dict[str, Any]:
    return {column: text.strict(getattr(tensor, column)) for column in _COLUMNS}


def _rows(operator: ReplayedOperator) -> list[dict[str, Any]]:
    own = {"name": operator.type, "verdict": operator.verdict, "reason": operator.reason}
    return [_row(tensor) for tensor in operator.outputs] or [own]


class Replay:
    """What `replay` found."""

    def __init__(self, dump: StoredDump, operators: list[ReplayedOperator]) -> None:
        self._dump = dump
        self.operators = operators
        """In order of execution."""
        self.first_wrong = next((x.op for x in operators if x.verdict == "wrong"), None)
        counts = Counter(operator.verdict for operator in operators)
        self.counts = {name: counts[name] for name in _VERDICTS}
        self.problems: list[str] = dump.problems
        """What could not be read, or was not written whole."""

    @property
    def status(self) -> int:
        """1 if any is wrong; else 2 if none was checked or the dump is cut short; else 0."""
        return 1 if self.counts["wrong"] else 2 if self.problems or not self.counts["ok"] else 0

    def _lines(self) -> list[str]:
        wrong = [x for x in self.operators if x.verdict == "wrong"]
        if wrong:
            lines = [f"First wrong operator: {wrong[0].op}", f"  {wrong[0].reason}"]
        elif self.counts["ok"]:
            is_whole = not self.counts["unchecked"] and not self.problems
            lines = [f"No operator {'' if is_whole else 'that was checked '}is wrong."]
        else:
            lines = ["Nothing could be checked."]
        reasons = Counter(x.reason for x in self.operators if x.verdict == "unchecked")
        sections = {
            "Also wrong": [f"{x.op}: {x.reason}" for x in wrong[1:]],
            "Unchecked": [f"{count:,}: {reason}" for reason, count in reasons.most_common()],
            "Not whole": self.problems,
            "Notes": self._dump.notes,
        }
        return text.summary([*lines, text.counted(self.counts, "operators")], sections)

    def summary(self) -> str:
        return "\n".join(self._lines())

    __str__ = summary

    def write_json(self, file: TextIO) -> None:
        """One object. NaN and the infinities are the strings `nan`, `inf` and `-inf`."""
        operators = [
            {name: getattr(x, name) for name in ("op", "type", "verdict", "reason")}
            | {"outputs": [_row(tensor) for tensor in x.outputs]}
            for x in self.operators
        ]
        head = {"first_wrong": self.first_wrong, "operator_counts": self.counts}
        rest = {"problems": self.problems, "notes": self._dump.notes, "status": self.status}
        file.write(json.dumps({**head, **rest, "operators": operators}) + "\n")

    def write_csv(self, path: str | PathLike[str]) -> None:
        rows = ({"op": x.op, **row} for x in self.operators for row in _rows(x))
        files.write_csv(path, ["op", *_COLUMNS], rows)

    def write_html(self, path: str | PathLike[str]) -> None:
        """One page that needs no network."""
        page = files.Page(
            f"Replay of {self._dump.path}", self._lines(), self.first_wrong, [], _COLUMNS, [], {}
        )
        page.error = "Each operator's worst error as a multiple of what is allowed"
        judged = iter(self.operators)

        def add(node: DumpedOperator, parent: int | None) -> None:
            facts = {"op": node.path, "kind": node.kind, "parent": parent, "verdict": "ok"}
            place, start = len(page.nodes), len(page.rows)
            if node.kind == "scope":
                page.nodes.append({**facts, "error": None, "rows": []})
                for child in node.children:
                    add(child, place)
                return
            operator = next(judged)
            for index, tensor in enumerate(operator.outputs, start):
                if tensor.heat_map and len(page.heat_maps) < files.MAX_HEAT_MAPS:
                    cells = tensor.heat_map["cells"].astype(float).round(3).tolist()
                    page.heat_maps[index] = {**tensor.heat_map, "cells": cells}
            page.rows += [[files.rounded(x.get(key)) for key in _COLUMNS] for x in _rows(operator)]
            error = text.strict(max((x.error for x in operator.outputs), default=None))
            rows = list(range(start, len(page.rows)))
            page.nodes.append({**facts, "verdict": operator.verdict, "error": error, "rows": rows})

        for root in self._dump.roots:
            add(root, None)
        page.write(path)

    def reproducer(self, op: str | None = None) -> DumpedReproducer:
        """That operator with its tensors; by default, the first wrong one."""
        if (wanted := self.first_wrong if op is None else op.strip().strip("/")) is None:
            raise Error("no operator is wrong, so name the one to reproduce")
        for node, judged in zip(self._dump, self.operators, strict=True):
            if node.path == wanted:
                return DumpedReproducer.of(node, judged)
        example = f"; its operators are like {self.operators[0].op!r}" if self.operators else ""
        raise Error(f"{self._dump.path} has no operator {op!r}{example}")


def replay(
    path: str | PathLike[str], *, progress: Callable[[int, int], object] | None = None
) -> Replay:
    """Recompute each operator of a dump from its recorded inputs, and judge its recorded outputs.

    `progress` is told the operators done, and their total.
    """
    dump, local = open_dump(path), threading.local()
    # An operator's steps are judged together, so that its weight is read once.
    groups = defaultdict(list)
    for node in dump:
        groups[re.sub(r"(^|/)\d+/", r"\1", node.path, count=1)].append(node)

    def judge(nodes: list[DumpedOperator]) -> list[ReplayedOperator]:
        engine = vars(local).setdefault("engine", Engine())
        return [verdict(node, engine) for node in nodes]

    judged: dict[DumpedOperator, ReplayedOperator] = {}
    with ThreadPoolExecutor(_THREADS) as threads:
        for nodes, verdicts in zip(
            groups.values(), threads.map(judge, groups.values()), strict=True
        ):
            judged.update(zip(nodes, verdicts, strict=True))
            if progress:
                progress(len(judged), len(dump))
    return Replay(dump, [judged[node] for node in dump])
