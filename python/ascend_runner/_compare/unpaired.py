"""What only one dump has, where nothing that both have shows whether it matters."""

from itertools import groupby

from .evidence import GOLDEN, TARGET, Evidence
from .findings import Findings, size_of
from .flow import Flow
from .rounding import jump

_SIDES = "golden", "target"


def _check_ports(findings: Findings) -> None:
    """An operator's tensor that one side lacks is unchecked, unless that side saved no inputs."""
    rows = findings.evidence.rows
    for node in findings.evidence.nodes:
        if node.kind != "operator" or not node.is_paired:
            continue
        for span in node.inputs, node.outputs:
            own = rows[span.start : span.stop]
            for side in GOLDEN, TARGET:
                lacking = sum(row.state == "unpaired" and row.looks[side] is None for row in own)
                has_some = any(row.looks[side] is not None for row in own)
                # A PyTorch call may take or give None in place of a tensor.
                if lacking and (not node.is_torch if has_some else span == node.outputs):
                    findings.gaps[f"the {_SIDES[side]} dump lacks one of its tensors"] += 1


def _tail(evidence: Evidence, run: list[int]) -> list[int]:
    """The unpaired operators after the last thing that was compared."""
    tail = []
    for index in reversed(run):
        node = evidence.nodes[index]
        if evidence.compared(node.outputs) or evidence.compared(node.inputs):
            break
        rows = (evidence.rows[at] for at in (*node.inputs, *node.outputs))
        is_extra = not node.is_paired and any(row.state == "unpaired" for row in rows)
        if is_extra and not evidence.passes_on(node):
            tail.append(index)
    return tail[::-1]


def judge_unpaired(flow: Flow, findings: Findings) -> None:
    evidence, nodes = findings.evidence, findings.evidence.nodes
    _check_ports(findings)
    by_run = sorted(evidence.order, key=lambda at: (nodes[at].step, nodes[at].run))
    for _, run in groupby(by_run, lambda at: nodes[at].run):
        if not (tail := _tail(evidence, list(run))):
            continue
        sides = [
            [at for at in tail if nodes[at].sides[side] and nodes[at].outputs]
            for side in (GOLDEN, TARGET)
        ]
        ends = [nodes[own[-1]].outputs.start for own in sides if own]
        if len(ends) == 2 and (row := evidence.across(*ends)) and row.is_compared:
            if not findings.ties and (size := jump(row, flow.background, flow.eps)) > 1:
                reason = (
                    f"the two runs end with other operators, and {size_of(evidence, ends[1], row)}"
                )
                findings.add("structure", sides[TARGET][0], None, reason, size=size)
        elif not findings.ties:
            side = _SIDES[nodes[tail[0]].sides[TARGET]]
            findings.gaps[f"only the {side} dump has it, and nothing after it was compared"] += len(
                tail
            )
