"""Comparing two dumps."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TextIO

from .. import _native
from .._native import Error
from .binfile import with_floats
from .output_files import PathLike, check_apart
from .reports import files, text
from .scanning import scan
from .scratch import Scratch

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, slots=True)
class ComparedTensor:
    """One row of a comparison. `docs/compare.md` defines the figures."""

    op: str
    name: str
    verdict: str
    """`match`, `differs`, `unpaired`, `unchecked`, or `fused` if an optimiser did away with it."""
    reason: str | None
    kind: str
    """What `op` is: a `scope`, an `operator` or a `kernel`."""
    golden_op: str | None
    golden_name: str | None
    golden_type: str | None
    target_type: str | None
    unreadable: bool
    rtol: float | None
    atol: float | None
    error: float | None
    cosine: float | None = None
    euclidean_distance: float | None = None
    max_absolute_error: float | None = None
    max_relative_error: float | None = None
    within_thousandth: float | None = None
    within_five_thousandths: float | None = None
    golden_nans: int | None = None
    target_nans: int | None = None
    golden_infinities: int | None = None
    target_infinities: int | None = None
    worst_index: list[int] | None = None
    worst_golden: float | None = None
    worst_target: float | None = None
    max_diff: float | None = None
    min_diff: float | None = None
    mean_diff: float | None = None
    norm_diff: float | None = None


_COLUMNS = [field.name for field in fields(ComparedTensor)]
_FLOATS = [field.name for field in fields(ComparedTensor) if "float" in str(field.type)]


class Comparison:
    """What `compare` found."""

    def __init__(
        self,
        native: _native.Comparison,
        paths: Sequence[PathLike | None],
        scratches: Sequence[Scratch],
    ) -> None:
        # The heat maps read the files again, so temporary ones have to stay.
        self._native, self._paths, self._scratches = native, paths, scratches
        self._overview = overview = self._parsed(native.overview())
        self.status: int = overview["status"]
        """1 if anything differs or is unpaired; else 2 if the job was not done in full; else 0."""
        self.first_divergence: str | None = overview["first_divergence"]
        """The first operator whose inputs match and whose outputs do not."""
        self.gradual: bool = overview["gradual"]
        """Whether most of that operator's error was in its inputs already."""
        growth = overview["largest_growth"]
        self.largest_growth: str | None = growth and growth["op"]
        """The operator that multiplies the error most."""
        self.counts: dict[str, int] = overview["tensor_counts"]
        self.problems: list[str] = overview["problems"]
        """What could not be read."""

    def _parsed(self, answer: str) -> Any:
        for scratch in self._scratches:
            answer = scratch.hide(answer)
        return json.loads(answer)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self._native), _ROWS_AT_ONCE):
            yield from self._parsed(self._native.rows(start, start + _ROWS_AT_ONCE))

    @cached_property
    def tensors(self) -> list[ComparedTensor]:
        """A row for every tensor of either dump, in order of execution."""
        return [ComparedTensor(**with_floats(row, _FLOATS)) for row in self._rows()]

    def _describe(self, index: int) -> list[str]:
        (row,) = self._parsed(self._native.rows(index, index + 1))
        lines = [f"  {row['name']}, {row['target_type']}: {row['reason']}"]
        if row["rtol"] is not None:
            figures = ("cosine", "max_absolute_error", "rtol", "atol")
            shown = [f"{x.replace('_', ' ')} {text.number(row[x])}" for x in figures if x in row]
            lines.append(f"  {', '.join(shown)}")
        return lines

    def _headline(self) -> list[str]:
        overview, growth = self._overview, self._overview["largest_growth"]
        if overview["first_difference"] is None:
            if not self.counts["match"]:
                return ["Nothing was compared."]
            if self.status or self.counts["unchecked"]:
                return ["The tensors that were compared match."]
            return ["The statistics match." if overview["by_statistics"] else "The dumps match."]
        if self.first_divergence is None:
            (row,) = self._parsed(self._native.rows(at := overview["first_difference"], at + 1))
            lines = [
                "No operator turns matching inputs into outputs that differ.",
                f"The first difference enters at {row['op']}",
                *self._describe(at),
            ]
        else:
            lead = "Error grows gradually, and first passes the tolerance at"
            lines = [f"{lead if self.gradual else 'First divergence:'} {self.first_divergence}"]
            lines += self._describe(overview["divergent_row"])
        if growth and (self.gradual or growth["op"] != self.first_divergence):
            before, after = (text.number(growth[x], 2) for x in ("input_error", "output_error"))
            lines.append(f"Error grows most at {growth['op']}, from {before} to {after}")
        return lines

    def _lines(self) -> list[str]:
        overview, lines = self._overview, self._headline()
        lines += [
            text.counted(overview["operator_counts"], "operators"),
            text.counted(self.counts, "tensors"),
        ]
        if count := overview["by_statistics"]:
            lines.append(
                f"For {count:,} of them only statistics were compared, which can match when the "
                "values do not."
            )
        sections = {
            "Unpaired": [f"{name}: {reason}" for name, reason in overview["unpaired"]],
            "Unchecked": [f"{count:,}: {reason}" for reason, count in overview["unchecked"]],
            "Not read": self.problems,
            "Notes": overview["notes"],
        }
        return text.summary(lines, sections)

    def summary(self) -> str:
        return "\n".join(self._lines())

    __str__ = summary

    def write_json(self, file: TextIO) -> None:
        """One object. NaN and the infinities are the strings `nan`, `inf` and `-inf`."""
        kept = ("first_divergence", "gradual", "largest_growth", "tensor_counts", "operator_counts")
        head = {key: self._overview[key] for key in (*kept, "by_statistics", "problems", "notes")}
        file.write(json.dumps({**head, "status": self.status})[:-1] + ', "tensors": [')
        for start in range(0, len(self._native), _ROWS_AT_ONCE):
            rows = self._parsed(self._native.rows(start, start + _ROWS_AT_ONCE))
            file.write(", " * (start > 0) + json.dumps(rows)[1:-1])
        file.write("]}\n")

    def write_csv(self, path: PathLike) -> None:
        check_apart([path], filter(None, self._paths))
        files.write_csv(path, _COLUMNS, self._rows())

    def write_html(self, path: PathLike) -> None:
        """One page that needs no network. It reads the tensors again for its heat maps."""
        check_apart([path], filter(None, self._paths))
        nodes, rows, differing = json.loads(self._native.nodes()), [], []
        for index, row in enumerate(self._rows()):
            rows.append([files.rounded(row.get(column)) for column in _COLUMNS[1:]])
            if row["verdict"] == "differs" and "cosine" in row:
                rank = row["op"] in (self.first_divergence, self.largest_growth)
                differing.append((not rank, row["kind"] != "operator", index))
        mapped = [index for *_, index in sorted(differing)[: files.MAX_HEAT_MAPS]]
        maps = json.loads(self._native.heat_maps(mapped))
        page = files.Page(
            title="{1} against {0}".format(*(x or "an array" for x in self._paths)),
            lines=self._lines(),
            focus=self.largest_growth if self.gradual else self.first_divergence,
            nodes=nodes,
            columns=_COLUMNS[1:],
            rows=rows,
            heat_maps={index: found for index, found in zip(mapped, maps, strict=True) if found},
        )
        page.write(path)


def _bound(name: str, given: float | None) -> float | None:
    try:
        if given is None or 0 <= given < math.inf:
            return None if given is None else float(given)
    except TypeError:
        pass
    raise Error(f"{name}: given {given!r}, expected a finite number that is not negative")


def compare(
    golden: Any,
    target: Any,
    *,
    mapping: Mapping[str, str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Comparison:
    """Pair and compare two dumps, archives, files or arrays.

    `mapping` takes names, types or paths in `golden` to those in `target`. `rtol` and `atol`
    replace the tolerances of floats. `progress` is told the elements done, and their total.
    """
    mapping = {} if mapping is None else mapping
    is_mapping = isinstance(mapping, Mapping)
    if not is_mapping or not all(isinstance(name, str) for x in mapping.items() for name in x):
        raise Error(f"mapping: given {mapping!r}, expected a dict from names to names")
    bounds = _bound("rtol", rtol), _bound("atol", atol)
    scratches = Scratch(), Scratch()
    sides = [scan(*side, progress) for side in zip((golden, target), scratches, strict=True)]
    native = _native.Comparison(sides[0], sides[1], dict(mapping), *bounds, progress)
    paths = [x if isinstance(x, str | os.PathLike) else None for x in (golden, target)]
    return Comparison(native, paths, scratches)
