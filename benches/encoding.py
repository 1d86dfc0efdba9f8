"""An ONNX sentence encoder on the CPU device, beside ONNX Runtime with all its fusions."""

import functools
import os
import time

import ascend_runner as ar
import numpy as np
import onnxruntime
from common import Row, best_seconds
from huggingface_hub import hf_hub_download

SHAPES = (1, 16), (1, 128), (8, 512)


def seconds(runner, session, shape):
    ids = np.random.default_rng(0).integers(1000, 20000, shape)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    encoders = lambda: runner(inputs)["last_hidden_state"], lambda: session.run(None, inputs)[0]
    np.testing.assert_allclose(*(encode() for encode in encoders), atol=1e-4)
    calls = max(1280 // ids.size, 1)
    # ONNX Runtime's threads spin for a while after a run, and would slow whoever comes next.
    pause = functools.partial(time.sleep, 0.2 / calls)
    return best_seconds(
        *(x for encode in encoders for x in (encode, pause)), rounds=9, calls=calls
    )[::2]


def measure():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    runner, options = ar.Runner(ar.from_onnx(path)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options)
    for shape in SHAPES:
        ours, peer = seconds(runner, session, shape)
        yield Row(
            "all-MiniLM-L6-v2, {}x{}, {} threads".format(*shape, threads),
            f"{ours * 1e3:.1f} ms",
            f"ONNX Runtime {peer * 1e3:.1f} ms",
            f"{ours / peer:.2f} of its time",
        )
