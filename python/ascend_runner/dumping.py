"""Dumping every operator's tensors as an msprobe tree."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from . import _native
from ._native import Error


@dataclass
class Dump:
    """What a dump holds. The figures are filled in when its block ends."""

    path: Path
    runs: int = 0
    tensors: int = 0
    bytes: int = 0
    """Tensor data written, not counting hard links."""
    peak_staging_bytes: int = 0


@contextmanager
def dump(path: str | PathLike[str], *, staging_bytes: int = 64 << 20) -> Iterator[Dump]:
    """Dump every run that the process launches inside the block, from any thread.

    Every file is complete when the block ends, and a failure to write raises. Copies wait for the
    writers in at most `staging_bytes` of memory; when that is full, the streams pause.
    """
    session = _native.Dump(path, staging_bytes)
    result = Dump(Path(path))

    def finish() -> None:
        result.runs, result.tensors, result.bytes, result.peak_staging_bytes = session.finish()

    try:
        yield result
    except BaseException as raised:
        try:
            finish()
        except Error as failure:
            if str(failure) != str(raised):
                raised.add_note(str(failure))
        raise
    finish()
