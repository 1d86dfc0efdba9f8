"""An operator in Python, alone and in a graph: python python_operator.py [DEVICE]"""

import sys

import ascend_runner as ar
import numpy as np


class MovingAverage(ar.Operator):
    """The mean of each `window` neighbours along the last axis."""

    inputs = (ar.Port("x", "float32"),)
    tiling_dtype = np.dtype([("scale", "f8")])

    def infer(self, inputs, window):
        (x,) = inputs
        if x.shape[-1] < window:
            raise ValueError(f"a row of {x.shape[-1]} is shorter than the window")
        return ar.TensorSpec((*x.shape[:-1], x.shape[-1] - window + 1), x.dtype)

    def workspace_size(self, inputs, outputs, window):
        return 8 * inputs[0].size

    def tiling(self, inputs, outputs, window):
        return {"scale": 1 / window}

    def execute(self, inputs, outputs, workspace, tiling, window):
        (x,), (y,) = inputs, outputs
        sums = np.cumsum(x, -1, "float64", out=workspace.view("float64").reshape(x.shape))
        y[..., 0] = sums[..., window - 1] * tiling["scale"]
        y[..., 1:] = (sums[..., window:] - sums[..., :-window]) * tiling["scale"]


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
average = MovingAverage()
x = np.random.default_rng(0).standard_normal((3, 50), "float32")
expected = np.lib.stride_tricks.sliding_window_view(x, 4, -1).mean(-1)
np.testing.assert_allclose(average(x, window=4, device=device), expected, atol=1e-6)

g = ar.Graph("Smooth")
signal = g.input("x", (3, "n"), "float32")
with g.stream(1):
    smooth = average(signal, window=4)
g.output("y", ar.ops.tanh(smooth))
runner = ar.Runner(g, device)
np.testing.assert_allclose(runner(x=x)["y"], np.tanh(expected), atol=1e-6)
print(runner.setup(x=x).tasks[0].info)
print(f"matches NumPy on {runner.device}")
