"""Writing a file so that no input is lost, and an old file stays whole until the new one is."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, TypeAlias

from .._native import Error

PathLike: TypeAlias = str | os.PathLike[str]

# Suffixes that tell other programs what a file holds.
_FORMATS = (
    *(".bin", ".npy", ".npz", ".onnx", ".pt", ".safetensors"),
    *(".csv", ".htm", ".html", ".json", ".ods", ".pdf", ".png", ".tsv", ".xls", ".xlsx"),
    *(".bz2", ".gz", ".tar", ".xz", ".zip"),
)
# What a report may replace inside a dump's folder: an earlier report, but not the dump's own.
_REPORTS = (".csv", ".htm", ".html", ".json", ".txt")
_OWN_TEXTS = ("statistic.csv", "mapping.csv", "op_param.json", "fault.txt")


def check_suffix(path: PathLike, suffixes: Sequence[str]) -> None:
    """Refuses a name that promises another format. One such as `.txt` promises none."""
    if (suffix := Path(path).suffix.lower()) in _FORMATS and suffix not in suffixes:
        raise Error(f"cannot write {path}: given the suffix {suffix}, expected {suffixes[0]}")


def _would_replace(output: Path, given: Path) -> bool:
    if not given.is_dir():
        return given.is_file() and output.is_file() and output.samefile(given)
    if not output.resolve().is_relative_to(given.resolve()):
        return False
    is_report = output.suffix.lower() in _REPORTS
    return output.name.lower() in _OWN_TEXTS or (output.is_file() and not is_report)


def check_apart(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike]) -> None:
    """Refuses outputs that would replace an input, a file of an input folder, or each other."""
    sources, taken = list(map(Path, inputs)), set()
    for output in (Path(path) for path in outputs if path is not None):
        try:
            clash = next((given for given in sources if _would_replace(output, given)), None)
            place, is_stream = output.resolve(), output.exists() and not output.is_file()
        except (OSError, RuntimeError, ValueError) as error:
            raise Error(f"cannot write {output}: {error}") from None
        if clash is not None:
            part = "part of " * clash.is_dir()
            raise Error(
                f"cannot write {output}: it is {part}the input {clash}; choose another name"
            )
        if place in taken and not is_stream:
            raise Error(f"cannot write {output}: it is named for two outputs")
        taken.add(place)


@contextmanager
def replacing(target: PathLike) -> Iterator[Path]:
    """A path to write to, which then takes the target's place in one step."""
    try:
        if Path(target).exists() and not Path(target).is_file() and not Path(target).is_dir():
            # A pipe or a device, such as /dev/stdout, holds nothing to lose.
            yield Path(target)
            return
        final = Path(target).resolve()
        if final.exists() and not os.access(final, os.W_OK):
            raise Error(f"cannot write {target}: it is read-only")
        with tempfile.TemporaryDirectory(".partial", ".", final.parent) as folder:
            yield (written := Path(folder, final.name))
            if final.exists():
                shutil.copymode(final, written)
            written.replace(final)
    except (OSError, RuntimeError, ValueError) as error:
        raise Error(f"cannot write {target}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def writing_text(target: PathLike, *suffixes: str) -> Iterator[TextIO]:
    check_suffix(target, suffixes)
    with (
        replacing(target) as written,
        written.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file
