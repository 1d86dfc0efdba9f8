"""A tiled kernel launched again and again at new addresses, beside a one-node ONNX model."""

import json
import os
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import ascend_runner as ar
import numpy as np
from common import Row, best_seconds

KERNEL = r"""
#include <ascend_runner.h>
AR_TILED_KERNEL(add) {
    const float *x = args[0], *w = args[1];
    float *y = args[2], *staged = args[3];
    for (uint64_t i = 0; i < *(const uint64_t *)args[4]; i++) y[i] = staged[i] = x[i] + w[i];
    return 0;
}
"""
# Preloaded, it counts every allocation of the process.
COUNTER = r"""
#include <stddef.h>
long allocations;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);
void *malloc(size_t n) { return allocations++, __libc_malloc(n); }
void *calloc(size_t k, size_t n) { return allocations++, __libc_calloc(k, n); }
void *realloc(void *p, size_t n) { return allocations++, __libc_realloc(p, n); }
int posix_memalign(void **p, size_t a, size_t n) {
    return allocations++, !(*p = __libc_memalign(a, n));
}
"""
STEP = np.arange(8, dtype="float32")
PAIRS = [(STEP + n, np.empty_like(STEP)) for n in range(1000)]


def compiled(source, path):
    flags = ["-O2", "-shared", "-fPIC", "-I", ar.include_dir(), "-o", path, "-xc", "-"]
    subprocess.run(["cc", *flags], input=source, text=True, check=True)
    return path


def our_kernel(folder, tilings):
    def tiling(inputs, outputs):
        tilings.append(inputs)
        return ar.Tiling(1, np.uint64(inputs[0].size), workspaces=[inputs[0].nbytes])

    binary = compiled(KERNEL, Path(folder) / "add.so")
    return ar.TiledKernel(binary, "add", tiling, inputs=["x", ar.Port("w", value=STEP)])


def count_work(launches):
    """The tiling calls and heap allocations of so many launches, once it is warm."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            **os.environ,
            "LD_PRELOAD": str(compiled(COUNTER, Path(folder) / "count.so")),
        }
        command = [sys.executable, __file__, folder, str(launches)]
        return json.loads(subprocess.check_output(command, env=environment))


def measure():
    from dispatch import onnx_model, session_of

    session = session_of(onnx_model(1))
    with tempfile.TemporaryDirectory() as folder:
        kernel = our_kernel(folder, [])

        def ours_into():
            for x, y in PAIRS:
                kernel(x, out=y)

        def ours():
            for x, _ in PAIRS:
                kernel(x)

        def peer():
            for x, _ in PAIRS:
                session.run(None, {"v0": x})

        into, fresh, theirs = (
            s / len(PAIRS) * 1e6 for s in best_seconds(ours_into, ours, peer, rounds=60)
        )
    assert all((y == session.run(None, {"v0": x})[0]).all() for x, y in PAIRS)
    counts = "{tilings} tilings, {allocations} allocations".format(**count_work(100_000))
    for work, time in (f"into a given array ({counts})", into), ("into a new array", fresh):
        peer_time, ratio = f"ONNX Runtime {theirs:.2f} µs", f"{time / theirs:.2f} of its time"
        yield Row(f"a tiled kernel's launch, {work}", f"{time:.2f} µs", peer_time, ratio)


if __name__ == "__main__":
    import ctypes

    tilings, pairs = [], cycle(PAIRS)
    kernel = our_kernel(sys.argv[1], tilings)
    allocations = ctypes.c_long.in_dll(ctypes.CDLL(None), "allocations")
    for _ in range(len(PAIRS) + 1):
        kernel(next(pairs)[0], out=PAIRS[0][1])
    before = len(tilings), allocations.value
    for _ in range(int(sys.argv[2])):
        x, y = next(pairs)
        kernel(x, out=y)
    after = len(tilings), allocations.value
    assert min(before) > 0, "the counters are not counting"
    print(json.dumps({"tilings": after[0] - before[0], "allocations": after[1] - before[1]}))
