"""Control flow, old opsets, quantised models and fused operators, against ONNX Runtime."""

import subprocess
import sys

import ascend_runner as ar
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

onnxruntime.set_default_logger_severity(4)


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> G {text}')


def agrees(model, *feeds, device="cpu", atol=1e-5):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    runner = ar.Runner(ar.from_onnx(model), device)
    for feed in feeds:
        for actual, expected in zip(runner(feed).values(), session.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, atol, strict=True)
    return runner


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape, "float32")


def one_node(op, inputs, outputs=1, opset=18, constants=(), **attributes):
    """A model and its feed. `constants` are the places of the inputs that are initializers."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    feed = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs) if x is not None}
    weights = [numpy_helper.from_array(feed.pop(f"x{at}"), f"x{at}") for at in constants]
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    made = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    node = helper.make_node(op, names, made, domain=domain and "com.microsoft", **attributes)
    graph = helper.make_graph(
        [node], "G", ports, [helper.make_empty_tensor_value_info(x) for x in made if x], weights
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


SQUEEZE = (
    """(float[b, s] x) => (float y) <int64 one = {1}, int64[1] axes = {1}> {
    shape = Shape(x)
    length = Gather(shape, one)
    is_one = Equal(length, one)
    [choice] z = If(is_one) <
        then_branch = A () => (float a) { [narrow] a = Squeeze(x, axes) },
        else_branch = B () => (float c) { [keep] c = Neg(x) }>
    y = Exp(z)
}""".replace("(float y)", "(y)")
    .replace("(float a)", "(a)")
    .replace("(float c)", "(c)")
)


def test_a_condition_on_shapes_is_decided_at_setup(device, tmp_path):
    runner = agrees(parse(SQUEEZE), {"x": normal(3, 1)}, {"x": normal(3, 2)}, device=device)
    plan = runner.setup(x=(4, 1))
    assert (plan.outputs["y"][0], plan.host_syncs) == ((4,), [])
    with ar.dump(tmp_path):
        runner(x=normal(3, 2))
    assert list(tmp_path.rglob("*_choice/*_keep/*ElewiseOperation"))


def test_a_branch_that_an_input_chooses_runs_on_the_device(device):
    model = parse("""(float[n] x, bool flag) => (float[n] y) {
        y = If(flag) <then_branch = A () => (a) { a = Sin(x) },
            else_branch = B () => (b) { b = Cos(x) }>
    }""")
    feeds = [{"x": normal(3), "flag": np.array(flag)} for flag in (True, False)]
    runner = agrees(model, *feeds, device=device)
    plan = runner.setup(feeds[0])
    assert "HostIf" not in plan.explain()
    with pytest.raises(ar.Error, match="'flag' to be True, as at setup"):
        plan.execute(feeds[1])
    with pytest.raises(ar.Error, match="depends on the value of 'flag'"):
        runner.setup(x=(3,), flag=())


def test_a_branch_that_the_data_chooses_runs_from_the_host(device):
    model = parse("""(float[n] x) => (float[?] y) <float zero = {0}, int64[1] far = {2}> {
        total = ReduceSum<keepdims = 0>(x)
        is_positive = Greater(total, zero)
        y = If(is_positive) <
            then_branch = A () => (a) { a = Gather(x, far) },
            else_branch = B () => (b) { b = Concat<axis = 0>(x, x) }>
    }""")
    feeds = [{"x": np.float32(x)} for x in ([1, 2, 3], [-1], [], [4, 5, 6, 7])]
    runner = agrees(model, *feeds, device=device)
    assert "HostIf" in runner.setup(feeds[0]).explain()
    with pytest.raises(ar.Error, match="index 2"):
        runner(x=[1])


def test_a_loop_that_the_data_ends(device):
    model = parse("""(float[n] x) => (float[?] last, float[?] totals)
    <float limit = {100}, bool go = {1}> {
        last, totals = Loop(, go, x) <body = B (int64 i, bool c, float[?] h)
            => (bool more, float[?] next, float total) {
            next = Concat<axis = 0>(h, h)
            total = ReduceSum<keepdims = 0>(next)
            more = Less(total, limit)
        }>
    }""")
    agrees(model, *({"x": np.float32(x)} for x in ([1, 2], [60], [0.5] * 3)), device=device)


@pytest.mark.parametrize("unrolled", [1 << 15, 6])
def test_scans_and_sequences_of_any_length(device, unrolled, monkeypatch):
    monkeypatch.setattr("ascend_runner._frontends.onnx.control._UNROLLED_NODES", unrolled)
    scan = parse("""(float[2, t] x, float[2] h) => (float[2] last, float[2, t] y) {
        last, y = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_output_axes = [-1], scan_input_directions = [1],
            body = B (float[2] s, float[2] v) => (float[2] a, float[2] b)
            { a = Add(s, v) b = Mul(a, h) }>
    }""")
    agrees(scan, *({"x": normal(2, t), "h": normal(2)} for t in (1, 7)), device=device)
    listed = parse("""(float[n, 2] x) => (float[2, n] y) <int64 zero = {0}> {
        rows = SplitToSequence<keepdims = 0>(x)
        first = SequenceAt(rows, zero)
        rest = SequenceErase(rows, zero)
        turned = SequenceInsert(rest, first)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(turned)
    }""")
    agrees(listed, {"x": normal(3, 2)}, {"x": normal(5, 2)}, device=device)


def test_files_as_tools_write_them(device):
    model = parse("""(float[n, 2] x, float[n, 2] z, float[2] w = {1, 2})
    => (float[?, ?] y, float[2] most)
    <int64[1] axes = {0}> {
        y = MatMul(scaled, turned)
        turned = Transpose(z)
        scaled = Mul(x, w)
        most = ReduceMax<keepdims = 0>(z, axes)
    }""")
    feeds = [{"x": normal(3, 2), "z": normal(rows, 2)} for rows in (3, 4, 0)]
    runner = agrees(
        model, *feeds, feeds[0] | {"w": normal(2)}, feeds[1] | {"w": normal(2)}, device=device
    )
    with pytest.raises(ar.Error, match="'v'"):
        runner(feeds[0], v=1)
    with pytest.raises(ar.Error, match="made from its own output"):
        ar.from_onnx(parse("(float x) => (float y) { a = Add(x, y) y = Neg(a) }"))


def test_loading_holds_the_weights_about_once(tmp_path):
    weights = [
        numpy_helper.from_array(np.full((1024, 1024), at, "float32"), f"w{at}") for at in range(25)
    ]
    model = parse(
        "(float[1024, 1024] x) => (float[1024, 1024] y) { y = Sum(x, "
        + ", ".join(x.name for x in weights)
        + ") }"
    )
    model.graph.initializer.extend(weights)
    onnx.save(model, tmp_path / "m.onnx")
    code = """
import re, sys, ascend_runner as ar, ascend_runner._frontends.onnx.loading
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
before, runner = peak(), ar.Runner(ar.from_onnx(sys.argv[1]))
print(peak() - before)
"""
    assert (
        90 < float(subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.onnx"])) < 130
    )


IMAGE, TOKENS, I32 = normal(2, 4, 5, 6), normal(2, 3, 16), np.int32
BYTES = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 6), "uint8")
SMALL = np.random.default_rng(1).integers(-60, 60, (16, 40), "int8")
SCALE, ZERO = np.float32(0.05), np.uint8(120)
STEPS = normal(5, 2, 3)
ANGLES = np.cos(normal(9, 2)), np.sin(normal(9, 2))
CASES = {
    "Clip 6": ("Clip", [IMAGE], {"opset": 7, "min": -0.5}),
    "Pad 2": ("Pad", [IMAGE], {"opset": 7, "pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 2.0}),
    "Slice 1": (
        "Slice",
        [IMAGE],
        {"opset": 9, "starts": [1, -3], "ends": [99, -1], "axes": [1, 3]},
    ),
    "TopK 1": ("TopK", [IMAGE], {"opset": 9, "k": 2, "outputs": 2}),
    "Upsample 7": (
        "Upsample",
        [IMAGE],
        {"opset": 7, "scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"},
    ),
    "Resize 10": ("Resize", [IMAGE, np.float32([1, 1, 0.6, 2.5])], {"opset": 10}),
    "Resize to sizes": (
        "Resize",
        [IMAGE, None, None, [2, 4, 3, 11]],
        {"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel"},
    ),
    "MaxPool of bytes": (
        "MaxPool",
        [BYTES],
        {"kernel_shape": [2, 3], "pads": [1, 0, 0, 2], "outputs": 2},
    ),
    "ConvTranspose SAME": (
        "ConvTranspose",
        [IMAGE, normal(4, 2, 3, 4)],
        {"strides": [2, 3], "auto_pad": "SAME_LOWER"},
    ),
    "LSTM with lengths": (
        "LSTM",
        [
            STEPS,
            normal(2, 16, 3),
            normal(2, 16, 4),
            normal(2, 32),
            I32([3, 5]),
            None,
            normal(2, 2, 4),
            normal(2, 12),
        ],
        {"hidden_size": 4, "direction": "bidirectional", "outputs": 3},
    ),
    "GRU": (
        "GRU",
        [STEPS, normal(1, 12, 3), normal(1, 12, 4), normal(1, 24)],
        {
            "hidden_size": 4,
            "activations": ["HardSigmoid", "Tanh"],
            "activation_alpha": [0.3],
            "activation_beta": [0.5],
            "outputs": 2,
        },
    ),
    "RoiAlign": (
        "RoiAlign",
        [IMAGE, np.float32([[-1, 0.5, 4, 7], [2, 2, 2.5, 3]]), [1, 0]],
        {"output_height": 2, "output_width": 3},
    ),
    "ConvInteger": (
        "ConvInteger",
        [BYTES, BYTES[:, :2, :2, :3], ZERO, ZERO],
        {"group": 2, "pads": [1, 1, 0, 1]},
    ),
    "MatMulInteger": (
        "MatMulInteger",
        [np.tile(BYTES.reshape(2, 120), 5), np.resize(SMALL, (600, 7)), ZERO, SMALL[0, :7]],
        {},
    ),
    "QLinearConv": (
        "QLinearConv",
        [
            BYTES,
            SCALE,
            ZERO,
            SMALL[:3, :16].reshape(3, 4, 2, 2),
            np.float32([0.01, 0.02, 0.03]),
            np.int8([0, 0, 0]),
            np.float32(0.1),
            ZERO,
            I32([9, -99, 500]),
        ],
        {},
    ),
    "QLinearAdd": (
        "ms.QLinearAdd",
        [BYTES, SCALE, ZERO, BYTES[0], np.float32(0.0317), ZERO, np.float32(0.0713), ZERO],
        {},
    ),
    "QLinearGlobalAveragePool": (
        "ms.QLinearGlobalAveragePool",
        [BYTES, SCALE, ZERO, np.float32(0.0713), ZERO],
        {"channels_last": 0},
    ),
    "QGemm": (
        "ms.QGemm",
        [BYTES.reshape(15, 16), SCALE, ZERO, SMALL, SCALE, np.int8(1), np.arange(40, dtype=I32)],
        {},
    ),
    "DynamicQuantizeMatMul": (
        "ms.DynamicQuantizeMatMul",
        [TOKENS, SMALL, SCALE, np.int8(0), normal(40)],
        {},
    ),
    "MatMulNBits": (
        "ms.MatMulNBits",
        [normal(3, 40), BYTES.reshape(10, 3, 8), normal(30), BYTES.reshape(-1)[:20]],
        {"K": 40, "N": 10, "block_size": 16, "bits": 4, "constants": [1, 2, 3]},
    ),
    "SkipLayerNormalization": (
        "ms.SkipLayerNormalization",
        [TOKENS, TOKENS[::-1], *normal(3, 16)],
        {"outputs": ["y", "", "", "sum"]},
    ),
    "SkipSimplifiedLayerNormalization": (
        "ms.SkipSimplifiedLayerNormalization",
        [TOKENS, TOKENS[::-1], normal(16)],
        {"epsilon": 1e-3},
    ),
    "SimplifiedLayerNormalization": (
        "SimplifiedLayerNormalization",
        [TOKENS, normal(16)],
        {"opset": 14},
    ),
    "EmbedLayerNormalization": (
        "ms.EmbedLayerNormalization",
        [
            I32([[1, 4, 2]]),
            I32([[0, 1, 1]]),
            normal(5, 8),
            normal(4, 8),
            normal(2, 8),
            *normal(2, 8),
            I32([[1, 1, 0]]),
        ],
        {"outputs": 2},
    ),
    "FastGelu": ("ms.FastGelu", [TOKENS, normal(16)], {}),
    "BiasGelu": ("ms.BiasGelu", [TOKENS, normal(16)], {}),
    "QuickGelu": ("ms.QuickGelu", [TOKENS], {"alpha": 1.5}),
    "FusedMatMul": ("ms.FusedMatMul", [TOKENS, TOKENS], {"transB": 1, "alpha": 0.5}),
    "FusedConv": (
        "ms.FusedConv",
        [IMAGE, normal(3, 4, 2, 2)],
        {"activation": "Clip", "activation_params": [0.0, 2.0]},
    ),
    **{
        f"Attention, mask {mask}": (
            "ms.Attention",
            [TOKENS, normal(16, 24) / 4, normal(24), I32(mask)],
            {"num_heads": 2, "unidirectional": len(mask) % 4 // 2},
        )
        for mask in ([3, 2], [3, 2, 1, 0], [[1, 1, 0], [1, 0, 1]])
    },
    "MultiHeadAttention": (
        "ms.MultiHeadAttention",
        [
            TOKENS,
            normal(2, 3, 16) / 2,
            TOKENS[::-1],
            normal(48),
            None,
            normal(1, 2, 3, 7),
            *normal(2, 2, 2, 4, 8),
        ],
        {"num_heads": 2, "outputs": 3},
    ),
    "RotaryEmbedding": (
        "ms.RotaryEmbedding",
        [TOKENS, [2], *ANGLES],
        {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 4},
    ),
    **{
        f"GroupQueryAttention, {past} past": (
            "ms.GroupQueryAttention",
            [
                normal(1, new, 64),
                *normal(2, 1, new, 32),
                *normal(2, 1, 2, past, 16),
                I32([past + new - 1]),
                I32(past + new),
                np.cos(normal(9, 8)),
                np.sin(normal(9, 8)),
            ],
            {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3},
        )
        for past, new in ((0, 4), (4, 1))
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_form_that_no_node_test_has(name, device):
    op, inputs, options = CASES[name]
    agrees(*one_node(op, inputs, **options), device=device)


@pytest.mark.parametrize("kind", ["float8e4m3fn", "float8e5m2", "float8e4m3fnuz", "int4", "uint4"])
def test_narrow_types_inside_a_graph(kind, device):
    code = getattr(onnx.TensorProto, kind.upper())
    model = parse(
        """(float[n] x) => (float[n] y) <float scale = {0.25}> {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }""",
        21,
    )
    model.graph.initializer.append(helper.make_tensor("zero", code, [], [int("int" in kind)]))
    x = np.concatenate([normal(500) * 10.0 ** np.linspace(-6, 5, 500), np.arange(-40, 40) / 8])
    agrees(model, {"x": x.astype("float32")}, device=device, atol=0)


def test_random_numbers_have_their_distribution_and_change_with_each_run(device):
    model, feed = one_node(
        "RandomNormalLike", [normal(4000)], mean=3.0, scale=2.0, seed=5.0, constants=[0]
    )
    runner = ar.Runner(ar.from_onnx(model), device)
    first, second = runner(feed)["y0"], runner(feed)["y0"]
    np.testing.assert_allclose(
        [first.mean(), first.std(), np.corrcoef(first, second)[0, 1]], [3, 2, 0], atol=0.1
    )
    np.testing.assert_array_equal(ar.Runner(ar.from_onnx(model), device)(feed)["y0"], first)
    model, feed = one_node(
        "Multinomial", [np.log(np.float32([[1, 3]]))], sample_size=4000, seed=1.0
    )
    assert ar.Runner(ar.from_onnx(model), device)(feed)["y0"].mean() == pytest.approx(
        0.75, abs=0.03
    )


def test_suppression_is_a_host_task_that_replay_judges(device, tmp_path):
    model, feed = one_node(
        "NonMaxSuppression",
        [normal(2, 30, 4), normal(2, 3, 30), [5], np.float32([0.2]), np.float32([0])],
    )
    runner = agrees(model, feed, device=device)
    assert "HostNonMaxSuppression" in runner.setup(feed).explain()
    with ar.dump(tmp_path):
        runner(feed)
    assert ar.replay(tmp_path).status == 0
