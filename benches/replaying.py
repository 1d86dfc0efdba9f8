"""Replaying SmolLM2's dump, beside the run that wrote it. The model is loaded beforehand."""

import shutil
import tempfile
import time

import ascend_runner as ar
from common import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3


def seconds(decoder, prompt, steps):
    root, start = tempfile.mkdtemp(), time.perf_counter()
    with ar.dump(root):
        list(decoder.steps(range(100, 100 + prompt), steps))
    dumped = time.perf_counter()
    result = ar.replay(root)
    replayed = time.perf_counter()
    shutil.rmtree(root)
    assert result.counts["ok"] == len(result.operators), result
    return replayed - dumped, dumped - start


def measure():
    for dtype in "float32", "float16", "bfloat16":
        decoder = ar.Decoder(MODEL, dtype=dtype)
        for prompt, steps in (5, 8), (128, 2):
            rounds = [seconds(decoder, prompt, steps) for _ in range(ROUNDS)]
            ours, run = map(min, zip(*rounds, strict=True))
            work = f"Replaying {steps} {dtype} steps after {prompt} tokens"
            yield Row(
                work, f"{ours:.2f} s", f"the dumped run, {run:.2f} s", f"{ours / run:.1f} times"
            )
