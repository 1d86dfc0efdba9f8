"""CSV files and HTML pages."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from os import PathLike
from typing import Any

from ..output_files import writing_text

CSV_SUFFIXES, HTML_SUFFIXES = (".csv",), (".html", ".htm")
MAX_HEAT_MAPS = 200
# What a spreadsheet takes for the start of a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


def _cell(value: object) -> object:
    is_text = isinstance(value, str) and value != "-inf"
    return f"'{value}" if is_text and str(value).lstrip().startswith(_FORMULA_STARTS) else value


def write_csv(
    path: str | PathLike[str], columns: Sequence[str], rows: Iterable[Mapping[str, object]]
) -> None:
    with writing_text(path, *CSV_SUFFIXES) as file:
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
        with writing_text(path, *HTML_SUFFIXES) as file:
            # With no `<` in it, nothing in the data can end its element.
            data = json.dumps(vars(self), separators=(",", ":")).replace("<", "\\u003c")
            file.writelines([before, data, after])
