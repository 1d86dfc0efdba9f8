"""An ONNX sentence encoder on the CPU device, beside ONNX Runtime with all its fusions."""

import os
import time

import ascend_runner as ar
import numpy as np
import onnxruntime
from common import Row, best_seconds
from huggingface_hub import hf_hub_download

LENGTH = 128


def measure():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (1, LENGTH))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    runner, options = ar.Runner(ar.from_onnx(path)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options)
    encoders = lambda: runner(inputs)["last_hidden_state"], lambda: session.run(None, inputs)[0]
    np.testing.assert_allclose(*(encode() for encode in encoders), atol=1e-4)
    # ONNX Runtime's threads spin for a while after a run, and would slow whoever comes next.
    ours, _, peer, _ = best_seconds(
        *(step for encode in encoders for step in (encode, lambda: time.sleep(0.02))), calls=10
    )
    yield Row(
        f"all-MiniLM-L6-v2, 1x{LENGTH}, {threads} threads",
        f"{ours * 1e3:.1f} ms",
        f"ONNX Runtime {peer * 1e3:.1f} ms",
        f"{ours / peer:.2f} of its time",
    )
