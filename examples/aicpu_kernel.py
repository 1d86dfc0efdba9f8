"""AI CPU kernels whose outputs' shapes depend on their data: python aicpu_kernel.py [DEVICE]"""

import subprocess
import sys
import tempfile
from pathlib import Path

import ascend_runner as ar
import numpy as np

SOURCE = r"""
#include <ascend_runner.h>

/* Bounded: the output has room for every element, and the ext-info takes its real length. */
AR_AICPU_KERNEL(above) {
    ar_call call = ar_from_head(param);
    const float *x = ar_address(call, 0);
    float *y = ar_address(call, 1), threshold;
    memcpy(&threshold, call.private_data, sizeof threshold);
    int64_t count = ar_elements(ar_shape_of(call, AR_INPUT_SHAPES, 0)), kept = 0;
    for (int64_t i = 0; i < count; i++)
        if (x[i] > threshold) y[kept++] = x[i];
    ar_shape_of(call, AR_OUTPUT_SHAPES, 0)->dims[0] = kept;
    return 0;
}

/* Unbounded: the kernel allocates the output, and describes it in a summary. */
AR_AICPU_KERNEL(repeat) {
    ar_call call = ar_from_head(param);
    const int64_t *times = ar_address(call, 0);
    int64_t count = ar_elements(ar_shape_of(call, AR_INPUT_SHAPES, 0)), total = 0;
    for (int64_t i = 0; i < count; i++)
        if (times[i] < 0 || __builtin_add_overflow(total, times[i], &total)) return 1;
    int64_t *y = ar_allocate_result(ar_address(call, 1), &total, 1, sizeof *y);
    if (!y) return 2;
    for (int64_t i = 0; i < count; i++)
        for (int64_t n = 0; n < times[i]; n++) *y++ = i;
    return 0;
}
"""

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
with tempfile.TemporaryDirectory() as folder:
    binary = Path(folder) / "selection.so"
    compile_c = ["cc", "-O2", "-shared", "-fPIC", "-I", ar.include_dir(), "-o", binary, "-xc", "-"]
    subprocess.run(compile_c, input=SOURCE, text=True, check=True)

    above = ar.AICpuKernel(
        binary,
        "above",
        inputs=[ar.Port("x", "float32")],
        infer=lambda inputs, threshold: ar.TensorSpec([ar.AtMost(inputs[0].size)], "float32"),
        private_data=lambda inputs, threshold: np.float32(threshold),
    )
    repeat = ar.AICpuKernel(
        binary,
        "repeat",
        inputs=[ar.Port("times", "int64")],
        infer=lambda inputs: ar.TensorSpec([None], "int64"),
    )

    x = np.random.default_rng(0).standard_normal(100, "float32") * 3
    kept = x[x > 1]
    np.testing.assert_array_equal(above(x, threshold=1, device=device), kept)

    g = ar.Graph("Selection")
    large = above(g.input("x", "n", "float32"), threshold=1)
    g.output("y", repeat(large.astype("int64")))
    runner = ar.Runner(g, device)
    np.testing.assert_array_equal(runner(x=x)["y"], np.arange(len(kept)).repeat(kept.astype(int)))
    print(runner.setup(x=x).tasks[0].info)
print(f"matches NumPy on {runner.device}")
