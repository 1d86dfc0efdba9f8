"""Which of the target's operators have to be judged on their own inputs.

Replay is imported only once one has to, since that takes as long as comparing 200 MB.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .._native import Error
from .evidence import GOLDEN, TARGET, Evidence, Node

if TYPE_CHECKING:
    from .._replay.judging import ReplayedOperator
    from .._replay.reproducer import Reproducer

_GROWTH = 3
_FLOAT32_NOISE = 4e-6


def _may_be_wrong(evidence: Evidence, node: Node, is_quiet: bool) -> bool:
    """An output that is as near to the golden one as the inputs are has no room for a fault."""
    outputs = evidence.compared(node.outputs)
    if not outputs or len(outputs) < len(node.outputs):
        return not is_quiet
    if any(row.differs or (row.is_mixed and row.peak) for row in outputs):
        return True
    carried = _GROWTH * max((row.peak for row in evidence.compared(node.inputs)), default=0)
    return any(row.peak > max(carried, row.eps, _FLOAT32_NOISE) for row in outputs)


def _has_data(evidence: Evidence, node: Node) -> bool:
    own = next((at for at in node.outputs if evidence.rows[at].looks[TARGET] is not None), None)
    if own is None or evidence.rows[own].state == "data":
        return own is not None
    return (tensor := evidence.tensor(own, TARGET)) is not None and tensor.has_data


def recomputed(
    evidence: Evidence, progress: Callable[[int, int], object] | None
) -> dict[int, ReplayedOperator]:
    is_quiet = not any(row.differs or (row.is_mixed and row.is_compared) for row in evidence.rows)
    chosen = {
        at: operator
        for at, node in enumerate(evidence.nodes)
        if node.kind == "operator" and node.sides[TARGET]
        if node.has_failed
        or (_may_be_wrong(evidence, node, is_quiet) and _has_data(evidence, node))
        if (operator := evidence.operator(at, TARGET))
    }
    if not chosen:
        return {}
    from .._replay.scheduling import judge_all

    return dict(zip(chosen, judge_all(list(chosen.values()), progress), strict=True))


def golden_verdict(evidence: Evidence, node: int) -> ReplayedOperator | None:
    from .._replay.engine import Engine
    from .._replay.judging import verdict

    operator = evidence.operator(node, GOLDEN)
    return None if operator is None else verdict(operator, Engine())


def reproducer(evidence: Evidence, path: str) -> Reproducer:
    from .._replay.emitted import reproducer_of
    from .._replay.scheduling import judge_all

    for index, node in enumerate(evidence.nodes):
        if node.path == path and (operator := evidence.operator(index, TARGET)):
            return reproducer_of(operator, *judge_all([operator], None))
    raise Error(f"the target has no operator {path!r}")
