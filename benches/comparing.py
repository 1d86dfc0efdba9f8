"""`ascend-runner compare` beside `msprobe compare`, as whole processes, and how its cost grows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ascend_runner as ar
import numpy as np
from common import Row, best_seconds

MSPROBE = Path(sys.executable).with_name("msprobe")
# The kernel's own figure, since `getrusage` would count the parent's memory too.
OURS = """
import atexit, sys
from ascend_runner.cli import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()
"""


def write_dumps(root, files, file_bytes):
    """The step folders of two float16 runs, whose inputs differ by rounding."""
    g = ar.Graph("Chain")
    x = g.input("x", (file_bytes // 2048, 1024), "float16")
    for _ in range(files // 2 - 1):
        x = ar.ops.tanh(x)
    g.output("y", x)
    runner, rng = ar.Runner(g), np.random.default_rng(0)
    start = rng.standard_normal((file_bytes // 2048, 1024), "float32")
    for name in "golden", "target":
        with ar.dump(Path(root, name)):
            runner(x=(start * rng.normal(1, 1e-4, start.shape)).astype("float16"))
    os.sync()
    return [next(Path(root, name).glob("atb_dump_data/data/*/0")) for name in ("golden", "target")]


def timed(*command, status=0):
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return time.perf_counter() - start, result


def ours(dumps, status=0, rounds=5):
    """The best time, and the most resident megabytes."""
    command = sys.executable, "-c", OURS, "compare", *dumps
    runs = [timed(*command, status=status) for _ in range(rounds)]
    peaks = [int(result.stderr.partition("VmHWM:")[2].split()[0]) for _, result in runs]
    return min(seconds for seconds, _ in runs), max(peaks) * 1024 / 1e6


def against_msprobe():
    with tempfile.TemporaryDirectory() as root:
        golden, target = dumps = write_dumps(root, 64, 8 << 20)
        seconds, megabytes = ours(dumps)
        figures = "compare, two dumps of 512 MiB", f"{seconds:.2f} s, {megabytes:.0f} MB"
        command = MSPROBE, "compare", "-m", "atb", "-gp", golden, "-tp", target, "-o", root
        peer = min(timed(*command)[0] for _ in range(2))
        assert list(Path(root).glob("*.xlsx")), "msprobe wrote no result"
    return Row(*figures, f"msprobe, {peer:.1f} s", f"{peer / seconds:.0f} times as fast")


def growth(work, *cases):
    """Timed within a process, so that starting Python does not flatter the ratio."""
    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        pairs = [write_dumps(root, *case) for root, case in zip((a, b), cases, strict=True)]
        times = best_seconds(*(lambda pair=pair: ar.compare(*pair) for pair in pairs), rounds=5)
        peaks = [ours(pair)[1] for pair in pairs]
    small, large = (f"{t * 1e3:.0f} ms, {mb:.0f} MB" for t, mb in zip(times, peaks, strict=True))
    return Row(work, large, f"a tenth, {small}", f"{times[1] / times[0]:.1f} times the time")


def unblocking():
    with tempfile.TemporaryDirectory() as root:
        matrix = np.ones((4096, 4096), "float16")
        ar.save(Path(root, "nz.bin"), ar.to_format(matrix, "FRACTAL_NZ"), "FRACTAL_NZ")
        tensor = ar.load(Path(root, "nz.bin"))
    own, peer = best_seconds(lambda: tensor.logical(matrix.shape), tensor.array.copy)
    figures = f"{own * 1e3:.1f} ms", f"a copy, {peer * 1e3:.1f} ms"
    return Row("FRACTAL_NZ to ND, 32 MiB", *figures, f"{own / peer:.2f} times its time")


def measure():
    yield against_msprobe()
    yield growth("compare, 64 files of 10 MiB", (64, 1 << 20), (64, 10 << 20))
    yield growth("compare, 20,000 files of 2 KiB", (2000, 2048), (20_000, 2048))
    yield unblocking()
