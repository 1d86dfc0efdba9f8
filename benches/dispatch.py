"""The cost per node of a chain of tiny operators, beside ONNX Runtime with fusion off."""

import ascend_runner as ar
import numpy as np
import onnxruntime
from common import Row, best_seconds
from onnx import TensorProto, helper, numpy_helper

NODES = 1000
X = np.arange(8, dtype="float32")


def our_chain():
    g = ar.Graph("Chain")
    y, step = g.input("x", X.shape, "float32"), g.constant("step", X)
    for _ in range(NODES):
        y = y + step
    g.output("y", y)
    runner = ar.Runner(g)
    return lambda: runner(x=X)["y"]


def onnx_runtime_session(length):
    nodes = [helper.make_node("Add", [f"v{i}", "step"], [f"v{i + 1}"]) for i in range(length)]
    ends = [
        [helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, X.shape)] for i in (0, length)
    ]
    graph = helper.make_graph(nodes, "Chain", *ends, [numpy_helper.from_array(X, "step")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def onnx_runtime_chain():
    session = onnx_runtime_session(NODES)
    return lambda: session.run(None, {"v0": X})[0]


def measure():
    chains = our_chain(), onnx_runtime_chain()
    np.testing.assert_array_equal(*(chain() for chain in chains))
    ours, peer = (seconds / NODES * 1e9 for seconds in best_seconds(*chains, calls=100))
    work = f"per node, chain of {NODES:,} tiny additions"
    yield Row(
        work, f"{ours:.0f} ns", f"ONNX Runtime {peer:.0f} ns", f"{ours / peer:.2f} of its time"
    )
