"""What watching costs the decoder, and a full dump of small tensors beside Huawei's probe."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ascend_runner as ar
import numpy as np
from common import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS, STEPS = 40, 3
OPERATORS, RUNS, ELEMENTS, STAGING_BYTES = 200, 10, 1024, 1 << 20


@contextlib.contextmanager
def idle(path):
    with contextlib.suppress(ar.Error), ar.dump(path, steps=10**9):
        yield


MODES = {
    "nothing, to show the noise": contextlib.nullcontext,
    "a dump that is waiting for its step": idle,
    "the exception dump": ar.dump_faults,
    "the overflow watch": ar.watch_overflow,
    "the flight recorder": ar.flight_recorder,
}


def overheads(dtype, root):
    """One step at position 128, again and again. Each mode's round is set against its neighbour."""
    decoder = ar.Decoder(MODEL, dtype=dtype)
    list(decoder.steps(range(100, 228), 2))
    inputs = {"tokens": [100], "positions": [128], "block_table": [range(9)], "last_tokens": [0]}
    inputs = {name: np.array(x, "int32") for name, x in inputs.items()}
    step = decoder.runner.setup(inputs).bind(inputs)

    def seconds(block):
        with block:
            step.execute()
            start = time.perf_counter()
            for _ in range(STEPS):
                step.execute()
            return (time.perf_counter() - start) / STEPS

    for name, mode in MODES.items():
        pairs = []
        for order in [1, -1] * ROUNDS:
            pairs.append(
                [seconds(x) for x in [mode(root), contextlib.nullcontext()][::order]][::order]
            )
        (ours, plain), ratio = np.median(pairs, axis=0), np.median(np.divide(*np.transpose(pairs)))
        times = f"{ours * 1e3:.2f} ms", f"unwatched, {plain * 1e3:.2f} ms"
        yield Row(f"A {dtype} decode step under {name}", *times, f"{ratio - 1:+.1%}")


def dump_ours(root):
    g = ar.Graph("Chain")
    y = g.input("x", ELEMENTS, "float32")
    for _ in range(OPERATORS):
        y = abs(y)
    g.output("y", y)
    runner, x = ar.Runner(g), np.random.default_rng(0).random(ELEMENTS, "float32")
    runner(x=x)
    start = time.perf_counter()
    with ar.dump(root, staging_bytes=STAGING_BYTES) as dump:
        for _ in range(RUNS):
            runner(x=x)
    assert dump.peak_staging_bytes <= STAGING_BYTES
    return time.perf_counter() - start


def dump_probe(root):
    """The same operators' files, and the same index, with no graph to run."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    from probe import Probe

    x = np.random.default_rng(0).random(ELEMENTS, "float32")
    save = Probe(root, "all").saver(x, dtype_code=0)
    files = ("before/intensor0.bin", "after/outtensor0.bin")
    folders = [
        f"0_1/{run}/0_Chain/{n}_AbsOperation" for run in range(RUNS) for n in range(OPERATORS)
    ]
    names = [f"{folder}/{file}" for folder in folders for file in files]
    start = time.perf_counter()
    for name in names:
        save(name)
    for path in (Path(root, "atb_dump_data/data", name) for name in names[-12:]):
        while not path.exists() or path.stat().st_size < x.nbytes:
            assert time.perf_counter() - start < 60, f"the probe did not write {path}"
            time.sleep(0.0002)
    return time.perf_counter() - start


def seconds_per_tensor(writer):
    os.sync()
    with tempfile.TemporaryDirectory() as root:
        seconds = subprocess.check_output([sys.executable, __file__, writer, root]).split()[-1]
    return float(seconds) / (2 * OPERATORS * RUNS)


def measure():
    with tempfile.TemporaryDirectory() as root:
        for dtype in "float32", "bfloat16":
            yield from overheads(dtype, root)
    rounds = [[seconds_per_tensor(writer) for writer in ("ours", "probe")] for _ in range(7)]
    ours, peer = np.median(rounds, axis=0) * 1e6
    times = f"{ours:.0f} µs", f"probe {peer:.0f} µs"
    yield Row("A full dump, per 4 KiB tensor", *times, f"{peer / ours:.1f} times as fast")


if __name__ == "__main__":
    print({"ours": dump_ours, "probe": dump_probe}[sys.argv[1]](sys.argv[2]))
