"""A tiled C kernel that sums each row's squares: python tiled_kernel.py [DEVICE]

The C is for the host, so `npu:0` runs it only on the simulator.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import ascend_runner as ar
import numpy as np

SOURCE = r"""
#include <ascend_runner.h>

typedef struct { uint64_t rows, columns, rows_per_block; } tiling_t;

/* The last block may have fewer rows than the others. */
static uint64_t end_of_block(const tiling_t *t, uint32_t block) {
    uint64_t end = (block + 1) * t->rows_per_block;
    return end < t->rows ? end : t->rows;
}

/* Key 0: short rows, summed in order. Its workspace is empty, but keeps its slot. */
AR_TILED_KERNEL(sum_squares_0) {
    const float *x = args[0];
    float *y = args[1];
    const tiling_t *t = args[3];
    for (uint64_t row = block_idx * t->rows_per_block; row < end_of_block(t, block_idx); row++) {
        const float *values = x + row * t->columns;
        y[row] = 0;
        for (uint64_t i = 0; i < t->columns; i++) y[row] += values[i] * values[i];
    }
    return 0;
}

/* Key 1: long rows, summed in pairs in this block's own part of the workspace. */
AR_TILED_KERNEL(sum_squares_1) {
    const float *x = args[0];
    float *y = args[1];
    const tiling_t *t = args[3];
    float *terms = (float *)args[2] + block_idx * t->columns;
    for (uint64_t row = block_idx * t->rows_per_block; row < end_of_block(t, block_idx); row++) {
        const float *values = x + row * t->columns;
        for (uint64_t i = 0; i < t->columns; i++) terms[i] = values[i] * values[i];
        for (uint64_t n = t->columns; n > 1; n = (n + 1) / 2)
            for (uint64_t i = 0; i < n / 2; i++) terms[i] += terms[i + (n + 1) / 2];
        y[row] = terms[0];
    }
    return 0;
}
"""


def tile(inputs, outputs):
    rows, columns = inputs[0].shape
    per_block = -(-rows // 8)
    blocks, is_long = -(-rows // per_block), columns > 64
    fields = {"rows": rows, "columns": columns, "rows_per_block": per_block}
    return ar.Tiling(blocks, fields, key=int(is_long), workspaces=[is_long * blocks * columns * 4])


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
with tempfile.TemporaryDirectory() as folder:
    binary = Path(folder) / "sum_squares.so"
    compile_c = ["cc", "-O2", "-shared", "-fPIC", "-I", ar.include_dir(), "-o", binary, "-xc", "-"]
    subprocess.run(compile_c, input=SOURCE, text=True, check=True)

    sum_squares = ar.TiledKernel(
        binary,
        "sum_squares",
        tile,
        inputs=[ar.Port("x", "float32")],
        infer=lambda inputs: ar.TensorSpec(inputs[0].shape[:1], "float32"),
        tiling_dtype=[("rows", "u8"), ("columns", "u8"), ("rows_per_block", "u8")],
    )

    g = ar.Graph("Norms")
    g.output("y", ar.ops.sqrt(sum_squares(g.input("x", ("rows", "columns"), "float32"))))
    runner = ar.Runner(g, device)
    for shape in (37, 10), (37, 5001):
        x = np.random.default_rng(0).standard_normal(shape, "float32")
        np.testing.assert_allclose(sum_squares(x, device=device), (x * x).sum(1), rtol=1e-5)
        np.testing.assert_allclose(runner(x=x)["y"], np.linalg.norm(x, axis=1), rtol=1e-5)
    print(runner.setup(x=x).explain())
print(f"matches NumPy on {runner.device}")
