"""Operators made of the functions in kernels.c."""

import ascend_runner as ar
import numpy as np

FIELDS = np.dtype([("count", "u4"), ("scale", "f4")])


def scaling(library, tiling=None, entry="scale", **options):
    def default(inputs, outputs, factor=2):
        return ar.Tiling(3, (inputs[0].size, factor))

    options = {"inputs": [ar.Port("x", "float32")], "tiling_dtype": FIELDS, **options}
    return ar.TiledKernel(library, entry, tiling or default, name="Scale", **options)


def positives(library, bounded, form="library"):
    def infer(inputs):
        rows = ar.AtMost(inputs[0].size) if bounded else None
        return ar.TensorSpec((rows, 2), "int32"), ar.TensorSpec((), "int64")

    options = {"inputs": ["x"], "outputs": ["rows", "total"], "infer": infer, "form": form}
    return ar.AICpuKernel(library, f"positives_{form}", name="Positives", **options)


def expected_rows(x):
    return np.stack([np.flatnonzero(x > 0), x[x > 0]], 1).astype("int32")
