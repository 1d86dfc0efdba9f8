"""What PyTorch's two exporters write for transformers."""

from collections import Counter

import ascend_runner as ar
import numpy as np
import pytest
from exports import MODELS, Logits, export, padded_batch

FUSED = {
    "bert": {"Attention": 2, "AddLayerNorm": 4, "LinearActivation": 2},
    "gpt2": {"Attention": 2, "AddLayerNorm": 4, "LinearActivation": 2},
    "t5": {"Attention": 6, "AddRmsNorm": 10, "LinearActivation": 4},
    "llama": {"Attention": 2, "AddRmsNorm": 4, "RotaryMul": 4, "GatedActivation": 2},
}


@pytest.fixture(
    scope="module",
    params=[(name, dynamo) for name in MODELS for dynamo in (False, True)],
    ids=lambda x: f"{x[0]}-{'dynamo' if x[1] else 'torchscript'}",
)
def exported(request, tmp_path_factory):
    name, dynamo = request.param
    # PyTorch cannot export T5's SDPA with dynamic shapes.
    module = Logits(name, "sdpa" if dynamo and name != "t5" else "eager")
    return module, ar.from_onnx(export(module, tmp_path_factory.mktemp(name) / "m.onnx", dynamo))


def test_it_runs_as_at_most_half_as_many_tasks(exported):
    module, graph = exported
    plain, optimised = (
        ar.Runner(graph, optimize=x).setup(padded_batch(2, 7)).tasks for x in (False, True)
    )
    assert 2 * len(optimised) <= len(plain)
    kinds = Counter(task.info.split()[0] for task in optimised)
    assert {kind: kinds[kind] for kind in FUSED[module.name]} == FUSED[module.name]


def test_it_equals_pytorch_at_other_shapes(exported, device):
    module, graph = exported
    runner = ar.Runner(graph, device)
    for inputs in padded_batch(3, 29), padded_batch(1, 1):
        np.testing.assert_allclose(runner(inputs)["y"], module.expected(inputs), 1e-4, 2e-5)


def test_its_dump_compares_clean_with_a_plain_one_and_replays_clean(exported, device, tmp_path):
    for name, optimize in ("plain", False), ("optimised", True):
        with ar.dump(tmp_path / name):
            ar.Runner(exported[1], device, optimize=optimize)(padded_batch(2, 7))
    for sides in ("plain", "optimised"), ("optimised", "plain"):
        comparison = ar.compare(*(tmp_path / side for side in sides))
        assert comparison.status == 0, comparison.summary()
        assert comparison.counts["fused"] > 0
    replayed = ar.replay(tmp_path / "optimised")
    assert replayed.status == 0, replayed.summary()
