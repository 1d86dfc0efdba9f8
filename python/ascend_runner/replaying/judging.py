"""An operator's verdict: its recorded outputs against what its inputs should give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._arrays import Array, is_float
from .._native import Error
from ..binfile import StoredTensor
from ..stored_dump import DumpedOperator, DumpedTensor
from . import pattern
from .engine import FLOAT64, Engine
from .recorded import Expected, Outputs, Recorded, Unchecked, limits
from .table import MAPPINGS

# What parameters and shapes that do not go together make NumPy and Python raise.
MISFITS = (ValueError, IndexError, TypeError, ArithmeticError, RecursionError)
_APPROXIMATION_ULPS = 4


@dataclass(frozen=True, slots=True)
class ReplayedTensor:
    """One output. `docs/replay.md` defines the figures."""

    name: str
    verdict: str
    type: str
    error: float
    """The worst, as a multiple of what is allowed."""
    wrong_elements: int = 0
    where: str | None = None
    worst_index: list[int] | None = None
    worst_recorded: float | None = None
    worst_expected: float | None = None
    worst_allowed: float | None = None
    heat_map: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def reason(self) -> str | None:
        return self.where and (
            f"{self.wrong_elements:,} wrong in {self.type}: {self.where}; at {self.worst_index} it "
            f"is {self.worst_recorded:.6g}, expected {self.worst_expected:.6g} within "
            f"{self.worst_allowed:.2g}"
        )


@dataclass(frozen=True, slots=True)
class ReplayedOperator:
    """The verdict on one operator, which `op` names by its path in the dump."""

    op: str
    type: str
    verdict: str
    """`ok`, `wrong` or `unchecked`."""
    reason: str | None = None
    outputs: Sequence[ReplayedTensor] = ()


def _usage(op: Recorded, actual: Array, expected: Expected) -> tuple[Array, Any]:
    """Each element's error as a multiple of what is allowed, and that allowance."""
    value = expected.value
    if not is_float(actual.dtype) and not is_float(value.dtype):
        # Integers wrap, and an int64 is not exact as a float.
        value = value.astype(actual.dtype)
        error = np.where(actual == value, 0, np.maximum(abs(actual.astype(FLOAT64) - value), 1))
        allowed = expected.slack()
    else:
        wide, value = actual.astype(FLOAT64), value.astype(FLOAT64, copy=False)
        allowed = np.fmax(expected.slack(), 0)
        if expected.ulps and is_float(actual.dtype):
            eps, largest, tiny = limits(actual.dtype)
            # What is too large may become infinite, or saturate.
            if not (abs(wide) + abs(value)).max(initial=0) < largest:
                allowed = np.fmax(allowed - np.fmax(abs(value) - largest, 0), 0)
                wide, value = wide.clip(-largest, largest), value.clip(-largest, largest)
            relative = expected.ulps * eps + _APPROXIMATION_ULPS * op.fine
            allowed = (
                allowed
                + np.fmax(relative * abs(value), 0)
                + max(tiny, limits(op.dtype)[2]) * max(1, expected.ulps)
            )
        error = abs(wide - value)
        if np.isnan(error.max(initial=0)):
            is_same = (wide == value) | (np.isnan(wide) & np.isnan(value))
            error = np.where(is_same, 0, np.where(np.isnan(error), np.inf, error))
    if expected.also and error.any():
        error = np.where(expected.also(actual), 0, error)
    # With no error, or no limit, the quotient may be NaN.
    return np.fmax(error / allowed, 0), allowed


def judge_output(op: Recorded, name: str, actual: Array, expected: Expected) -> ReplayedTensor:
    described = f"{actual.dtype}{list(actual.shape)}"
    shape = list(expected.value.shape)
    misfit = Unchecked(f"its {name} is {described}, but its inputs and parameters give {shape}")
    if actual.size != expected.value.size:
        raise misfit
    worst = 0.0
    if actual.dtype != expected.value.dtype or actual.tobytes() != expected.value.tobytes():
        usage, allowed = _usage(op, actual.reshape(shape), expected)
        if not (worst := float(usage.max(initial=0))) and usage.size and np.isinf(allowed).all():
            raise Unchecked("for such inputs, its result is not defined")
    if worst <= 1:
        # ATB merges and splits axes freely, but does not swap them.
        own, theirs = ([length for length in x if length != 1] for x in (actual.shape, shape))
        if own != theirs and sorted(own) == sorted(theirs):
            raise misfit
        return ReplayedTensor(name, "ok", described, worst)
    usage = np.reshape(usage, actual.shape)
    at, is_wrong = int(usage.argmax()), usage > 1
    return ReplayedTensor(
        *(name, "wrong", described, worst, int(is_wrong.sum()), pattern.where(is_wrong)),
        worst_index=[int(index) for index in np.unravel_index(at, actual.shape)],
        worst_recorded=actual.flat[at].item(),
        worst_expected=expected.value.flat[at].item(),
        worst_allowed=float(np.broadcast_to(allowed, expected.value.shape).flat[at]),
        heat_map=pattern.heat_map(usage),
    )


def readings(op: Recorded) -> Iterator[Outputs]:
    if op.is_custom:
        raise Unchecked("it is a custom operator, whose code a dump does not hold")
    if op.type not in MAPPINGS:
        raise Unchecked(f"{op.type} is not covered")
    for tensor in (*op.inputs, *op.outputs):
        if not tensor.has_data:
            raise Unchecked("it was dumped without its data")
        if tensor.is_opaque or tensor.dtype.startswith(("float8", "complex")):
            raise Unchecked(f"{tensor.dtype} is not covered")
    found: Any = MAPPINGS[op.type](op)
    yield from [found] if isinstance(found, list) else found


def _actual(op: Recorded, stored: StoredTensor, expected: Expected) -> Array:
    return stored.array if expected.is_stored else op.read(stored, expected.value.shape)


def judge(
    op: Recorded, names: Sequence[str], actual: Sequence[Array] | None = None
) -> tuple[int, list[ReplayedTensor]]:
    """The reading that suits the outputs best, by its place, and their verdicts under it.

    The outputs are `actual`, or else those recorded.
    """
    tried = []
    for place, reading in enumerate(readings(op)):
        if len(names) > len(reading):
            raise Unchecked(f"{len(names)} outputs are recorded, but this form has {len(reading)}")
        given = actual or [_actual(op, *pair) for pair in zip(op.outputs, reading, strict=False)]
        judged = [judge_output(op, *each) for each in zip(names, given, reading, strict=False)]
        if wrong := sum(output.wrong_elements for output in judged):
            tried.append((wrong, place, judged))
        elif len(names) < len(reading):
            raise Unchecked(f"only {len(names)} of its {len(reading)} outputs are recorded")
        elif op.ambiguity:
            raise Unchecked(op.ambiguity)
        else:
            return place, judged
    if op.used_defaults or not tried:
        raise Unchecked(op.ambiguity or "it has no op_param.json, and the defaults do not fit")
    return min(tried)[1:]


def executions(node: DumpedOperator) -> list[tuple[list[DumpedTensor], list[DumpedTensor]]]:
    """The inputs and outputs of each. The vendor's probes append when a path comes again."""
    records: dict[str, list[DumpedTensor]] = {}
    for tensor in node.tensors:
        if not tensor.name.startswith("before/outtensor"):
            records.setdefault(tensor.name.partition("#")[2], []).append(tensor)
    found = []
    for tensors in records.values():
        # An input that was saved on both sides comes first as it was before.
        ports = {(x.is_output, x.index): x for x in reversed(tensors)}
        inputs, outputs = (
            [ports[key] for key in sorted(ports) if key[0] == side] for side in (0, 1)
        )
        for own, what in (inputs, "input"), (outputs, "output"):
            if gap := next((n + 1 for n, x in enumerate(own) if x.index != n), 0):
                raise Unchecked(f"its {what} {gap - 1} is not recorded")
        found.append((inputs, outputs))
    return found


def recorded(node: DumpedOperator, execution: Any, engine: Engine) -> Recorded:
    inputs, outputs = ([tensor.stored for tensor in own] for own in execution)
    return Recorded(node.type, node.params, inputs, outputs, engine)


def _was_overwritten(inputs: Sequence[DumpedTensor], outputs: Sequence[DumpedTensor]) -> bool:
    late = [x.stored.array.tobytes() for x in inputs if x.name.lower().startswith("after/")]
    return any(output.stored.array.tobytes() in late for output in outputs) if late else False


def _failure(node: DumpedOperator, engine: Engine) -> str:
    try:
        next(readings(recorded(node, executions(node)[0], engine)))
        there = "the CPU computes it from the same inputs"
    except Error as error:
        there = f"the CPU fails too: {str(error).rpartition(']: ')[2]}"
    except (Unchecked, StopIteration, *MISFITS) as why:
        there = f"it cannot be recomputed: {why}"
    return f"it failed when it ran: {node.fault}; {there}"


def _verdict(node: DumpedOperator, engine: Engine) -> ReplayedOperator:
    if node.time is None and node.type not in MAPPINGS and not node.type.endswith("Operation"):
        raise Unchecked(
            f"{node.type} is not covered; if it is a graph, dump its children (save_child)"
        )
    if node.fault is not None:
        return ReplayedOperator(node.path, node.type, "wrong", _failure(node, engine))
    so_far: list[ReplayedTensor] = []
    for inputs, outputs in executions(node) or [([], [])]:
        if not outputs:
            raise Unchecked("its outputs are not recorded")
        op = recorded(node, (inputs, outputs), engine)
        _, judged = judge(op, [tensor.name for tensor in outputs])
        so_far += judged
        if wrong := next((output for output in judged if output.verdict == "wrong"), None):
            if _was_overwritten(inputs, outputs):
                raise Unchecked("its inputs were saved after it had run, and it overwrites one")
            assumed = f" (assuming {op.assumed}, which the dump does not record)" * bool(op.assumed)
            reason = f"{wrong.name}: {wrong.reason}{assumed}"
            return ReplayedOperator(node.path, node.type, "wrong", reason, so_far)
    return ReplayedOperator(node.path, node.type, "ok", None, so_far)


def verdict(node: DumpedOperator, engine: Engine) -> ReplayedOperator:
    try:
        with np.errstate(all="ignore"):
            return _verdict(node, engine)
    except Unchecked as why:
        reason = str(why)
    except (Error, MemoryError) as error:
        reason = f"it cannot be recomputed: {str(error) or 'there is too little memory'}"
    except MISFITS as error:
        reason = f"its parameters and shapes do not go together: {error}"
    return ReplayedOperator(node.path, node.type, "unchecked", reason)
