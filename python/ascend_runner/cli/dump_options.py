"""The options that `generate` and `run` share for dumping."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import click

import ascend_runner as ar

from ..dumping import CONTENTS, FORMATS, PORTS

Command = TypeVar("Command", bound=Callable[..., Any])
_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}


def _words(given: str) -> list[str]:
    return [word.strip() for word in given.split(",")]


def _steps(given: str) -> list[range]:
    found = [re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", word) for word in _words(given)]
    if not all(found):
        raise ValueError(f"given {given!r}, expected such as 0,4-7")
    return [range(int(x[1]), int(x[2] or x[1]) + 1) for x in found if x]


def _numbers(given: str) -> list[int]:
    return [int(word) for word in _words(given)]


def _bytes(given: str) -> int:
    if not (found := re.fullmatch(r"(\d+)\s*([kmgt]?)(?:i?b)?", given.strip().lower())):
        raise ValueError(f"given {given!r}, expected such as 500M or 20G")
    return int(found[1]) << _UNITS[found[2]]


_OPTIONS = [
    click.option("--dump", type=click.Path(), metavar="DIR", help="Dump operators' tensors."),
    click.option("--dump-format", type=click.Choice(FORMATS, case_sensitive=False)),
    click.option("--dump-ids", type=_words, metavar="0_1,0_4", help="Only these operators."),
    click.option("--dump-names", type=_words, metavar="Linear,Mlp", help="Only such names."),
    click.option("--dump-paths", type=_words, metavar="PATH,...", help="Only these folders."),
    click.option("--dump-children/--no-dump-children", default=None, help="What they hold too."),
    click.option("--dump-steps", type=_steps, metavar="0,4-7", help="Only these runs."),
    click.option("--dump-devices", type=_numbers, metavar="0,1", help="Only these devices."),
    click.option("--dump-ports", type=click.Choice(PORTS, case_sensitive=False)),
    click.option("--dump-content", type=click.Choice(CONTENTS, case_sensitive=False)),
    click.option("--dump-max-bytes", type=_bytes, metavar="SIZE", help="The cap.  [default: 100G]"),
    click.option("--dump-reserve-bytes", type=_bytes, metavar="SIZE", help="Space to leave free."),
]


def dump_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def dump_as_asked(options: dict[str, Any]) -> AbstractContextManager[ar.Dump | None]:
    """Takes its own out of `options`."""
    path = options.pop("dump")
    given = {key: options.pop(key) for key in list(options) if key.startswith("dump_")}
    choices = {key.removeprefix("dump_"): x for key, x in given.items() if x is not None}
    if path is None and choices:
        raise click.UsageError(f"--dump-{next(iter(choices)).replace('_', '-')} needs --dump DIR")
    return nullcontext() if path is None else ar.dump(path, **choices)
