"""The engine's own cost, on chains of tiny additions, beside ONNX Runtime with fusion off."""

import itertools

import ascend_runner as ar
import numpy as np
import onnxruntime
from common import Row, best_seconds
from onnx import TensorProto, helper, numpy_helper

NODES, MANY_NODES = 1000, 100_000
X = np.arange(8, dtype="float32")


def our_graph(length, shape=X.shape, step=X):
    g = ar.Graph("Chain")
    y, step = g.input("v0", shape, "float32"), g.constant("step", step)
    for _ in range(length):
        y = y + step
    g.output("y", y)
    return g


def onnx_model(length, shape=X.shape, step=X):
    nodes = [helper.make_node("Add", [f"v{i}", "step"], [f"v{i + 1}"]) for i in range(length)]
    ends = [[helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, shape)] for i in (0, length)]
    graph = helper.make_graph(nodes, "Chain", *ends, [numpy_helper.from_array(step, "step")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def row(work, seconds, unit, scale):
    ours, peer = (x * scale for x in seconds)
    times = f"{ours:.3g} {unit}", f"ONNX Runtime {peer:.3g} {unit}"
    return Row(work, *times, f"{ours / peer:.2f} of its time")


def calls(length, count):
    runner, session = ar.Runner(our_graph(length)), session_of(onnx_model(length))
    np.testing.assert_array_equal(runner(v0=X)["y"], session.run(None, {"v0": X})[0])
    return best_seconds(lambda: runner(v0=X), lambda: session.run(None, {"v0": X}), calls=count)


def new_shapes(lengths):
    declared = NODES, ("n",), X[1:2]
    runner, session = ar.Runner(our_graph(*declared)), session_of(onnx_model(*declared))
    ours, theirs = itertools.tee(np.ones(length, "float32") for length in lengths)
    seconds = best_seconds(
        lambda: runner(v0=next(ours)),
        lambda: session.run(None, {"v0": next(theirs)}),
        rounds=1,
        calls=len(lengths),
    )
    assert runner.stats.cache_misses == len(lengths)
    return seconds


def setups(length):
    graph, model = our_graph(length), onnx_model(length)
    return best_seconds(lambda: ar.Runner(graph).setup(), lambda: session_of(model), rounds=3)


def measure():
    yield row(f"Per node, chain of {NODES:,} tiny additions", calls(NODES, 100), "ns", 1e9 / NODES)
    for name, lengths in ("1 to 256", range(1, 257)), ("1 to 2,048 by 128", range(1, 2049, 128)):
        seconds = np.min([new_shapes(lengths) for _ in range(5)], axis=0)
        yield row(f"The same, a new length at each call, {name}", seconds, "ns", 1e9 / NODES)
    yield row("One tiny operator from Python", calls(1, 5000), "µs", 1e6)
    many, fewer = setups(MANY_NODES), setups(MANY_NODES // 10)
    yield row(f"Setting up {MANY_NODES:,} nodes", many, "s", 1)
    times = f"{many[0]:.3g} s", f"a tenth of the nodes, {fewer[0]:.3g} s"
    yield Row("  its growth", *times, f"{many[0] / fewer[0]:.1f} times the time")
