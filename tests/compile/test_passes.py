"""What users gain from each pass, and from composite operators."""

import ascend_runner as ar
import numpy as np
import onnx
import pytest
import simulator
import torch
from ascend_runner import ops
from helpers import BF16, assert_close, assert_same, graph_of, random_array, softmax


def imported(ports, body, output="float y"):
    text = f'<ir_version: 9, opset_import: ["" : 21]> g ({ports}) => ({output}) {{ {body} }}'
    return ar.from_onnx(onnx.parser.parse_model(text))


def kinds(runner, **inputs):
    return [task.info.split()[0] for task in runner.setup(inputs).tasks]


@pytest.mark.parametrize(
    "name", ["Softplus", "LogSoftmax", "Mish", "Elu", "Selu", "Celu", "Softsign"]
)
@pytest.mark.parametrize("optimize", [True, False])
def test_what_a_composite_discards_alarms_nobody(device, tmp_path, name, optimize):
    x = np.float32([20, 1, 100, -100, 0])
    runner = ar.Runner(imported("float[5] x", f"y = {name}(x)"), device, optimize=optimize)
    with ar.watch_overflow(tmp_path) as watch:
        result = runner(x=x)["y"]
    module = getattr(torch.nn, name.upper() if "elu" in name.lower() else name)
    assert_close(result, module(*[0][: name == "LogSoftmax"])(torch.tensor(x).double()), 1e-6)
    assert (watch.count, len(runner.nodes)) == (0, 1)


def test_constant_work_is_done_once(rng):
    g, w = ar.Graph(), rng.standard_normal((64, 64), dtype="float32")
    x = g.input("x", (1, 64), "float32")
    g.output("y", x @ g.constant("w", w).T * ops.rsqrt(g.constant("v", w[0] ** 2) + 1))
    runner = ar.Runner(g)
    assert kinds(runner) == ["MatMul", "Mul"]
    assert_close(runner(x=w[:1])["y"], w[:1].astype(float) @ w.T / np.sqrt(w[0] ** 2 + 1), 64)


def test_an_overflow_among_constants_is_left_for_the_watch(tmp_path):
    g = ar.Graph()
    g.output("y", g.input("x", 1, "float32") + ops.exp(g.constant("w", np.float32([100]))))
    with ar.watch_overflow(tmp_path), pytest.raises(ar.Error, match="ExpOperation"):
        ar.Runner(g)(x=[1])


def test_an_unused_node_neither_runs_nor_fails(device):
    g = graph_of(lambda x: [ops.take(x, [9]), -x][1], x := np.ones(2, "float32"))
    assert_same(ar.Runner(g, device)(x0=x)["y0"], -x)
    with pytest.raises(ar.Error, match="index 9"):
        ar.Runner(g, device, optimize=False)(x0=x)


def test_a_written_log_sum_exp_does_not_overflow(device, tmp_path):
    runner = ar.Runner(imported("float[2] x", "e = Exp(x) s = ReduceSum(e) y = Log(s)"), device)
    with ar.watch_overflow(tmp_path):
        assert_close(runner(x=[100, 100])["y"], [100 + np.log(2)])


@pytest.mark.npu_only
def test_only_the_constants_that_tasks_read_are_uploaded(device):
    def copies(count):
        g = ar.Graph()
        y = g.input("x", 4, "float32")
        for index in range(count):
            g.constant(f"unused{index}", np.ones(4))
            y = y * 2
        g.output("y", y)
        before = simulator.calls()
        ar.Runner(g, device)
        return sum(n for name, n in (simulator.calls() - before).items() if "Memcpy" in name)

    assert copies(20) == copies(1) > 0


def test_a_float16_softmax_rounds_once(rng):
    x = random_array(rng, (64, 512), "float16")
    runner = ar.Runner(imported("float16[64, 512] x", "y = Softmax(x)", "float16 y"))
    assert kinds(runner) == ["SoftmaxV2"]
    np.testing.assert_allclose(runner(x=x)["y"], softmax(x.astype(float)), 2**-11 * 1.01, 2**-25)


def attention(q, k, v, mask):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    return (ops.softmax(q @ ops.swapaxes(k, -1, -2) * 0.25 + mask) @ v).transpose(0, 2, 1, 3)


@pytest.mark.parametrize("dtype", ["float32", "float16", BF16])
@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(1, 1, 1), (1, 400, 64), (25, 17, 5), (1100, 9, 16)]
)
def test_fused_attention_equals_pytorch(rng, dtype, queries, keys, size):
    shapes = (2, queries, 3, size), (2, keys, 3, size), (2, keys, 3, size + 1), (2, 1, 1, keys)
    arrays = [random_array(rng, shape, dtype) for shape in shapes]
    runner = ar.Runner(graph_of(attention, *arrays))
    assert kinds(runner) == ["Attention"]
    *tensors, mask = (torch.tensor(x.astype(float)) for x in arrays)
    heads = (x.transpose(1, 2) for x in tensors)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=0.25)
    result = runner({f"x{n}": x for n, x in enumerate(arrays)})["y0"]
    atol = {"float32": 1e-5, "float16": 6e-3}.get(dtype, 5e-2)
    np.testing.assert_allclose(result.astype(float), expected.transpose(1, 2), atol=atol)


def test_attention_holds_no_score_matrix():
    arrays = [np.zeros(shape, "float32") for shape in [(1, 8192, 2, 8)] * 3 + [(8192,)]]
    assert ar.Runner(graph_of(attention, *arrays)).setup().workspace_size < 1 << 20


@pytest.mark.parametrize("dtype", ["float32", "float16", BF16])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 385, 17), (150, 64, 200), (0, 3, 4), (13, 800, 48)]
)
def test_a_prepacked_product_equals_numpy(rng, dtype, shape):
    rows, depth, columns = shape
    x, w, b = (
        random_array(rng, dims, dtype) for dims in ((rows, depth), (depth, columns), columns)
    )
    g = graph_of(lambda x: [ops.linear(x, w.T.copy(), b), ops.relu(x @ w + b)], x)
    plain, active = ar.Runner(g)(x0=x).values()
    expected = x.astype(float) @ w.astype(float) + b.astype(float)
    assert_close(plain, expected, depth)
    assert_close(active, np.maximum(expected, 0), depth)
