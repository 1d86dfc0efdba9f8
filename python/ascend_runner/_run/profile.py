"""Where the time of a run goes, task by task."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from .. import _native
from .._dumps.output_files import check_suffix, writing_text
from .._native import Error

PHASES = ("await", "prepare", "launch", "compute", "callback")


@dataclass(frozen=True)
class TaskRecord:
    """One task of one run. Times are in seconds."""

    name: str
    path: str
    node_type: str
    """As a dump names it, such as `ElewiseOperation`."""
    operator: str
    """The task's own, such as `Add`. A node may be lowered to several tasks."""
    task_type: str
    device: str
    run: int
    stream: int
    """The stream in the plan. `stream_id` and `task_id` are the device's own numbers."""
    stream_id: int
    task_id: int
    block_dim: int
    inputs: tuple[tuple[str, str, tuple[int, ...]], ...]
    """Each tensor's dtype, format and shape."""
    outputs: tuple[tuple[str, str, tuple[int, ...]], ...]
    start: float
    """When it began to compute, counted from the start of the profile."""
    phases: dict[str, float]


@dataclass
class Profile:
    """What `profile` recorded. It is filled in when the block ends."""

    tasks: list[TaskRecord] = field(default_factory=list)

    def table(self) -> str:
        """Milliseconds in each phase by operator, the one that computed longest first."""
        groups = defaultdict(list)
        for task in self.tasks:
            groups[task.operator].append(task.phases)
        totals = {
            operator: {phase: sum(phases[phase] for phases in group) for phase in PHASES}
            for operator, group in groups.items()
        }
        computed = sum(total["compute"] for total in totals.values()) or 1
        rows = [["Operator", "Tasks", *(f"{phase} ms" for phase in PHASES), "Share"]]
        for operator, total in sorted(totals.items(), key=lambda item: -item[1]["compute"]):
            times = [f"{seconds * 1e3:.3f}" for seconds in total.values()]
            share = f"{total['compute'] / computed:.1%}"
            rows.append([operator, str(len(groups[operator])), *times, share])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )

    __str__ = table

    def write_trace(self, path: str | PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens: a track per stream, a slice per task."""
        with writing_text(path, ".json") as file:
            file.write(json.dumps({"traceEvents": list(self._events())}))

    def _events(self) -> Iterator[dict[str, Any]]:
        devices = sorted({task.device for task in self.tasks})
        for pid, device in enumerate(devices, 1):
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": device}}
        ends: dict[tuple[int, int], int] = {}
        for task in sorted(self.tasks, key=lambda task: task.start):
            pid = devices.index(task.device) + 1
            track = {"pid": pid, "tid": pid * 1000 + task.stream}
            if (pid, task.stream) not in ends:
                name = {"name": f"stream {task.stream}"}
                yield {"ph": "M", "name": "thread_name", **track, "args": name}
            # Perfetto drops a slice that overlaps another on its track, if only by rounding.
            start = max(round(task.start * 1e9), ends.get((pid, task.stream), 0))
            duration = round(task.phases["compute"] * 1e9)
            ends[pid, task.stream] = start + duration + 2
            facts = {key: value for key, value in vars(task).items() if key != "phases"}
            facts |= {f"{phase} µs": seconds * 1e6 for phase, seconds in task.phases.items()}
            times = {"ts": start / 1e3, "dur": duration / 1e3}
            yield {"ph": "X", "name": task.operator, **track, **times, "args": facts}


@contextmanager
def profile(trace: str | PathLike[str] | None = None) -> Iterator[Profile]:
    """Time every task that the process launches inside the block, from any thread.

    With `trace`, that file is written when the block ends, even after a failure.
    """
    result = Profile()
    if trace is not None and not Path(trace).parent.is_dir():
        raise Error(f"cannot write the trace {trace}: its folder does not exist")
    if trace is not None:
        check_suffix(trace, [".json"])
    session = _native.Profile()
    try:
        yield result
    finally:
        for facts in session.finish():
            facts["phases"] = dict(zip(PHASES, facts["phases"], strict=True))
            result.tasks.append(TaskRecord(**facts))
        if trace is not None:
            result.write_trace(trace)
