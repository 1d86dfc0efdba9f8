"""Standard output and error that may be closed, full or broken. The job is done regardless."""

import io
import os
import sys
from typing import Any


class _Forgiving(io.FileIO):
    has_failed = False

    def write(self, data: Any) -> int:
        if not self.has_failed:
            try:
                return super().write(data)
            except OSError:
                self.has_failed = True
        return len(data)


def _guard(name: str, number: int) -> _Forgiving | None:
    if (old := getattr(sys, name)) is not getattr(sys, f"__{name}__"):
        # A program that calls us has redirected it.
        return None
    if old is None:
        # Otherwise the next file that is opened would take its number, and get its text.
        os.dup2(os.open(os.devnull, os.O_WRONLY), number)
    raw = _Forgiving(number, "w", closefd=False)
    encoding, buffer = getattr(old, "encoding", None), io.BufferedWriter(raw)
    setattr(sys, name, io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True))
    return raw


class Streams:
    """Takes the place of both, for the rest of the process."""

    def __init__(self) -> None:
        self._output = _guard("stdout", 1)
        _guard("stderr", 2)

    def lost_results(self) -> bool:
        sys.stdout.flush()
        return self._output is not None and self._output.has_failed
