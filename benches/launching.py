"""AscendCL calls and host time per decode step, on the simulator with its kernels switched off.

The time is ours plus the simulator's bookkeeping. It says nothing of an NPU's speed.
"""

import os
import sys
import tempfile
from pathlib import Path

import ascend_runner as ar
from common import Row, best_seconds

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import simulator
from tiny_models import write_model

MODES = {
    "captured": {},
    "executors reused": {"capture": False},
    "neither": {"capture": False, "reuse_executors": False},
}


def per_step(model, options):
    steps = ar.Decoder(model, device="npu:0", **options).steps([2, 3], 200)
    for _ in range(4):
        next(steps)
    simulator.set("idle")
    before = simulator.calls()
    next(steps)
    calls = (simulator.calls() - before).total()
    (seconds,) = best_seconds(steps.__next__, rounds=10, calls=10)
    simulator.reset()
    return calls, seconds


def measure():
    os.environ["ASCEND_HOME_PATH"] = str(simulator.ROOT)
    for layers in (2, 30):
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder), num_hidden_layers=layers)
            figures = {mode: per_step(folder, options) for mode, options in MODES.items()}
        plain_calls, plain_seconds = figures.pop("neither")
        for mode, (calls, seconds) in figures.items():
            yield Row(
                f"simulated decode step, {layers} layers, {mode}",
                f"{calls:,} calls, {seconds * 1e6:,.0f} µs",
                f"with neither {plain_calls:,} calls, {plain_seconds * 1e6:,.0f} µs",
                f"{seconds / plain_seconds:.2f} of the host time",
            )
