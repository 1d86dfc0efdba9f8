"""A small dump of our own."""

import ascend_runner as ar
import numpy as np
from helpers import graph_of

X = np.arange(1, 13, dtype="float32").reshape(3, 4)


def dumped(root, **options):
    with ar.dump(root, **options):
        ar.Runner(graph_of(lambda x: ar.ops.silu(x * 2), X))(x0=X)
    return root
