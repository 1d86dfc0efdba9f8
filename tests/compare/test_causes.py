"""Causes in our own dumps. `benches/causes.py` plants the same faults in real models."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import ascend_runner as ar
import numpy as np
import planting
import pytest
from ascend_runner import ops
from helpers import cli
from subjects import Blocks

HALVES = ["float16", "bfloat16"]
KINDS = "weight", "operator", "kernel", "input", "structure", "parameter"


def dumped(subject, path, dtype="float32", device="cpu", change=planting.unchanged, **options):
    _, run = subject.build(dtype, device, change, **options)
    with ar.dump(path):
        run(subject.inputs(3))
    return path


@pytest.fixture
def golden(tmp_path):
    return dumped(Blocks(1), tmp_path / "golden")


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS * 2)))
def test_a_planted_fault_is_the_first_cause(tmp_path, device, seed, kind):
    subject, target = Blocks(10 + seed), tmp_path / "target"
    golden = dumped(subject, tmp_path / "golden")
    run = planting.Run(subject, subject.inputs(3), HALVES[seed // len(KINDS)], device, target, seed)
    planted = getattr(run, kind)(ar.open_dump(golden))
    result = ar.compare(golden, target)
    assert planted.is_named_by(result.causes[0]), (planted, result.causes)
    assert (result.status, result.first_divergence) == (1, result.causes[0].op)


@pytest.mark.parametrize(("dtype", "seed"), [("float16", 0), ("float16", 1), ("bfloat16", 0)])
def test_a_dtype_that_ruins_the_result(tmp_path, device, dtype, seed):
    planted = planting.precision(tmp_path, dtype, device, seed)
    (cause,) = ar.compare(tmp_path / "golden", tmp_path / "target").causes
    assert planted.is_named_by(cause)


@pytest.mark.parametrize(("dtype", "optimize"), list(itertools.product(HALVES, [True, False])))
def test_rounding_is_no_cause(golden, tmp_path, device, dtype, optimize):
    target = dumped(Blocks(1), tmp_path / "target", dtype, device, optimize=optimize)
    result = ar.compare(golden, target)
    assert (result.status, result.causes) == (0, [])
    assert result.summary().startswith(
        "No cause: only rounding differs.\n  The final output differs"
    )
    assert ar.compare(golden, target, strict=True).status == bool(result.counts["differs"])
    for reduce in planting.statistics_alone, planting.outputs_alone:
        sides = (reduce(x, x.with_name(x.name + reduce.__name__)) for x in (golden, target))
        assert ar.compare(*sides).causes == []


def zeroed_row(x):
    return x * (np.arange(len(x)) != 5)[:, None].astype(x.dtype)


@pytest.mark.parametrize(
    ("spoil", "pattern"),
    [
        (zeroed_row, "row 5"),
        (lambda x: x.T.copy(), "a transpose"),
        (lambda x: x * 1.03, "a scale of 1.03"),
    ],
)
def test_each_wrong_weight_is_listed_once_with_its_pattern(golden, tmp_path, spoil, pattern):
    names = ["layers.0.v.weight", "layers.2.o.weight"]
    target = dumped(
        Blocks(1), tmp_path / "t", "bfloat16", change=lambda n, x: spoil(x) if n in names else x
    )
    causes = ar.compare(golden, target).causes
    assert [(x.kind, x.name) for x in causes] == [("weight", name) for name in names]
    assert all(pattern in cause.pattern for cause in causes)


def test_a_tie_is_no_cause_and_hides_no_later_fault(tmp_path):
    for side, dtype in ("golden", "float32"), ("target", "bfloat16"):
        g = ar.Graph("Chooser")
        best = ops.argmax(g.input("scores", (1, 3), dtype) * 2, -1)
        g.output("y", ops.tanh(ops.take(g.constant("table", np.eye(3).astype(dtype)), best, 0)))
        with ar.dump(tmp_path / side):
            ar.Runner(g)(scores=np.float32([[1, 1.001, 0]]).astype(dtype))
    sides = tmp_path / "golden", tmp_path / "target"
    result, (_, chooser, _, last) = ar.compare(*sides), ar.open_dump(sides[1])
    assert (result.status, result.ties) == (0, [chooser.path])
    planting.overwrite(last.tensors[-1], last.outputs[0].array * 2)
    assert [(x.kind, x.op) for x in ar.compare(*sides).causes] == [("operator", last.path)]


def test_the_command_gives_causes_and_a_reproducer(golden, tmp_path):
    target = dumped(Blocks(1), tmp_path / "target", "bfloat16")
    assert cli("compare", golden, target).returncode == 0
    assert cli("compare", golden, target, "--strict").returncode == 1
    op = next(x for x in ar.open_dump(target) if x.type == "SoftmaxOperation")
    planting.overwrite(op.tensors[-1], op.outputs[0].array / 2)
    result = cli("compare", golden, target, "--json", "--emit", tmp_path / "bug")
    (cause,) = json.loads(result.stdout)["causes"]
    assert (result.returncode, cause["kind"], cause["op"]) == (1, "operator", op.path)
    assert ar.Reproducer.load(tmp_path / "bug").check().verdict == "ok"
    assert len(cli("compare", golden, target).stdout.splitlines()) < 20


def test_the_story_in_the_readme(tmp_path):
    model, root = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[2]
    command = [sys.executable, root / "examples/spoil_checkpoint.py", model, tmp_path / "spoilt"]
    subprocess.run(command, check=True)
    runs = {"golden": (model, "float32"), "healthy": (model, "bfloat16")}
    for name, (own, dtype) in (runs | {"faulty": (tmp_path / "spoilt", "bfloat16")}).items():
        options = "--max-new-tokens", "1", "--dtype", dtype, "--dump", tmp_path / name
        assert (
            cli("generate", own, "--prompt", "The capital of France is", *options).returncode == 0
        )
    session = (root / "README.md").read_text().partition("```console")[2].partition("```")[0]
    for status, step in enumerate(session.split("$ ascend-runner compare ")[1:]):
        sides, _, shown = step.partition("\n")
        result = cli("compare", *(tmp_path / side for side in sides.split()))
        pattern = ".*".join(map(re.escape, re.split(r"\.\.\.|[\d.]+%", shown)))
        assert (result.returncode, bool(re.match(pattern, result.stdout, re.DOTALL))) == (
            status,
            True,
        )
