"""Walks two runs side by side, and blames what rounding and earlier faults do not explain."""

from collections.abc import Callable
from itertools import groupby

from .evidence import Evidence
from .findings import Findings
from .flow import Flow
from .inputs import Inputs
from .operators import Operators
from .precision import Losses
from .quantised import find_quantised_causes, is_against_float
from .recomputing import recomputed
from .unpaired import judge_unpaired


def find_causes(
    evidence: Evidence, has_tolerance: bool, progress: Callable[[int, int], object] | None
) -> Findings:
    """With `has_tolerance`, the user has given one, and what is within it is no cause."""
    findings, flow, nodes = Findings(evidence, has_tolerance), Flow(evidence), evidence.nodes
    if is_against_float(evidence):
        find_quantised_causes(evidence, findings, progress)
        return findings
    losses = Losses(flow, findings)
    inputs = Inputs(flow, findings, losses)
    operators = Operators(flow, findings, losses, inputs, recomputed(evidence, progress))
    for _, group in groupby(evidence.order, lambda at: nodes[at].step):
        inputs.was_derailed = findings.is_derailed
        for index in (step := list(group)):
            if nodes[index].kind == "operator":
                operators.judge(index)
            else:
                operators.judge_scope(index)
        losses.end_step(step)
    judge_unpaired(flow, findings)
    return findings
