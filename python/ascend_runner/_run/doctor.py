"""What a CANN installation lacks, and whether its device agrees with the CPU."""

import platform
from collections import Counter
from dataclasses import dataclass, field

from .. import _native
from .selftest import DTYPES, Check, run_checks


@dataclass(frozen=True)
class Problem:
    missing: str
    """`toolkit`, `library`, `symbol`, `driver`, `device` or `kernel package`."""
    detail: str
    advice: str


@dataclass(frozen=True)
class Diagnosis:
    """What could be learnt, up to the first problem. With none, the device has been tested."""

    device: str
    root: str | None
    libraries: list[str]
    version: str | None
    chip: str | None
    devices: int | None
    notes: list[str]
    """Optional symbols that are absent, and what each one costs."""
    problem: Problem | None
    checks: list[Check] = field(default_factory=list)

    def report(self) -> str:
        """Markdown that reads well as plain text, for a terminal or a bug report."""
        host = f"Python {platform.python_version()}, {platform.machine()}"
        facts = {
            "ascend-runner": f"{_native.VERSION}, {host}",
            "Device": self.device,
            "CANN": self.root,
            "Libraries": ", ".join(self.libraries),
            "Runtime version": self.version,
            "Visible devices": self.devices,
            "Chip": self.chip,
        }
        lines = [f"- {name}: {fact}" for name, fact in facts.items() if fact not in (None, "")]
        lines += [f"- Note: {note}" for note in self.notes]
        if problem := self.problem:
            lines += ["", f"Missing {problem.missing}: {problem.detail}.", problem.advice]
        return "\n".join(lines + self._table())

    def _table(self) -> list[str]:
        if not self.checks:
            return []
        cells: dict[str, dict[str, str]] = {}
        for check in self.checks:
            cells.setdefault(check.name, {})[check.dtype] = check.verdict
        rows = [["Against the CPU", *DTYPES], ["---"] * (1 + len(DTYPES))]
        rows += [[name, *(row.get(dtype, "") for dtype in DTYPES)] for name, row in cells.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        bad = [check for check in self.checks if check.verdict not in ("ok", "absent")]
        absent = Counter(check.detail for check in self.checks if check.verdict == "absent")
        return [
            "",
            *(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows),
            "",
            f"{len(self.checks) - len(bad) - absent.total()} of {len(self.checks)} checks are ok.",
            *(f"- {count} absent: {detail}" for detail, count in absent.items()),
            *(f"- {check.name} in {check.dtype}: {check.detail}" for check in bad),
        ]


def doctor(device: str = "npu:0") -> Diagnosis:
    """Inspect the CANN installation. If `device` works, test each operator against the CPU."""
    found = _native.inspect_npu(device)
    problem, saturates = found.pop("problem"), found.pop("saturates")
    if problem:
        return Diagnosis(device, **found, problem=Problem(*problem))
    return Diagnosis(device, **found, problem=None, checks=run_checks(device, saturates))
