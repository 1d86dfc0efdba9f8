"""CSV files and HTML pages."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

from .._native import Error

MAX_HEAT_MAPS = 200
# What a spreadsheet takes for the start of a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


@contextmanager
def _writing(path: str | PathLike[str]) -> Iterator[TextIO]:
    try:
        with Path(path).open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {path}: {error}") from None


def _cell(value: object) -> object:
    is_text = isinstance(value, str) and value != "-inf"
    return f"'{value}" if is_text and str(value).lstrip().startswith(_FORMULA_STARTS) else value


def write_csv(
    path: str | PathLike[str], columns: Sequence[str], rows: Iterable[Mapping[str, object]]
) -> None:
    with _writing(path) as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def rounded(value: Any) -> Any:
    """Eight digits are more than a page shows, and make it much smaller."""
    return float(f"{value:.8g}") if isinstance(value, float) else value


@dataclass
class Page:
    title: str
    lines: list[str]
    """The summary. The first is the headline."""
    focus: str | None
    """The node that is open at first."""
    nodes: list[dict[str, Any]]
    """`op`, `kind`, `parent`, `verdict`, `error` and `rows`. Parents come first."""
    columns: list[str]
    rows: list[list[Any]]
    heat_maps: dict[int, dict[str, Any]]
    """By row."""
    error: str = "The relative error of each operator's worst output element"
    """What the plot shows."""

    def write(self, path: str | PathLike[str]) -> None:
        def part(name: str) -> str:
            return resources.files(__package__).joinpath(name).read_text("utf-8")

        before, after = part("page.html").replace("/*script*/", part("page.js")).split("/*data*/")
        with _writing(path) as file:
            # With no `<` in it, nothing in the data can end its element.
            data = json.dumps(vars(self), separators=(",", ":")).replace("<", "\\u003c")
            file.writelines([before, data, after])
