"""A gated MLP, beside NumPy: python mlp.py [DEVICE]"""

import sys

import ascend_runner as ar
import numpy as np

rng = np.random.default_rng(0)
x = rng.standard_normal((8, 64), "float32")
gate, up, down = rng.standard_normal((3, 64, 64), "float32") / 8

g = ar.Graph("Block")
h = ar.ops.rms_norm(g.input("x", ("n", 64), "float32"), np.ones(64, "float32"))
with g.scope("Mlp"):
    h = ar.ops.silu(h @ g.constant("gate", gate)) * (h @ g.constant("up", up))
    g.output("y", h @ g.constant("down", down))
y = ar.Runner(g, sys.argv[1] if len(sys.argv) > 1 else "cpu")(x=x)["y"]

normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
expected = (normed @ gate / (1 + np.exp(-normed @ gate)) * (normed @ up)) @ down
print("right" if np.allclose(y, expected, atol=1e-4) else "wrong")
