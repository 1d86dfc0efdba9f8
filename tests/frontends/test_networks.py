"""Vision and audio networks give ONNX Runtime's values, from both of PyTorch's exporters."""

import ascend_runner as ar
import networks
import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download


def assert_near(actual, expected, share=2e-4):
    assert actual.shape == expected.shape
    assert expected.std() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * abs(expected).max())


@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize("name", networks.NETWORKS)
def test_at_two_sizes_on_both_devices(name, dynamo, tmp_path):
    make, sizes = networks.NETWORKS[name]
    path = networks.export(
        networks.prepared(make, True, sizes[0]), tmp_path / "m.onnx", sizes, dynamo
    )
    session, graph = onnxruntime.InferenceSession(path), ar.from_onnx(path)
    for device in "cpu", "npu:0":
        runner = ar.Runner(graph, device)
        for inputs in map(networks.inputs_for, sizes):
            assert_near(runner(inputs)["out"], session.run(None, inputs)[0])
        if not dynamo:
            with ar.dump(tmp_path / device[:3]):
                runner(inputs)
            assert ar.replay(tmp_path / device[:3]).status == 0
    assert dynamo or ar.compare(tmp_path / "cpu", tmp_path / "npu").status == 0


def test_the_published_int8_sentence_encoder():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    runner, session = ar.Runner(ar.from_onnx(path)), onnxruntime.InferenceSession(path)
    errors = []
    for length in range(4, 13):
        ids = np.random.default_rng(length).integers(1000, 20000, (1, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        (actual,), (expected,) = runner(inputs).values(), session.run(None, inputs)
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    # The last bit of a float can tip a rounding to int8, and that spreads. So ONNX Runtime differs
    # from itself by up to 13% when its optimisations are turned off.
    assert np.median(errors) < 1e-5
    assert max(errors) < 0.15
    assert "IntegerMatMul" in runner.setup(inputs).explain()


def test_a_piper_voice_without_noise():
    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    runner, session = ar.Runner(ar.from_onnx(path)), onnxruntime.InferenceSession(path)
    for length in 12, 31:
        ids = np.random.default_rng(0).integers(3, 60, (1, length))
        inputs = {
            "input": ids,
            "input_lengths": np.array([length]),
            "scales": np.float32([0, 1, 0]),
        }
        assert_near(runner(inputs)["output"], session.run(None, inputs)[0], 2e-3)
