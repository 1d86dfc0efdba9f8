import json
import shutil

import ascend_runner as ar
import numpy as np
import onnx
import onnxruntime
import pytest
import simulator
from helpers import assert_same, cli, steps_of
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from tiny_models import write_model

X = np.arange(12, dtype="float32").reshape(3, 4) - 5
W = np.arange(8, dtype="float32").reshape(4, 2)


def parse(text, opset=18):
    imports = f'["": {opset}, "local": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}>\n{text}")


def layer():
    model = parse("g (float[n, 4] x) => (float[n, 2] y) { h = MatMul(x, w) y = Relu(h) }")
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    model.graph.node[0].name = "/block.0/投影"
    return model


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "模型 1" / "Layer.ONNX"
    path.parent.mkdir()
    onnx.save(layer(), path, "protobuf", save_as_external_data=True, location="w", size_threshold=0)
    return path


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return ar.from_onnx(path), onnxruntime.InferenceSession(path)


def test_minilm_matches_onnx_runtime_without_host_synchronisation(encoder, device, rng):
    graph, session = encoder
    runner = ar.Runner(graph, device)
    for shape in [(1, 7), (3, 20), (1, 128), (2, 1), (1, 7)]:
        ids = rng.integers(0, 30000, shape)
        mask = (np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))).astype("int64")
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        (actual,), (expected,) = runner(inputs).values(), session.run(None, inputs)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
        assert runner.setup(inputs).host_syncs == []
    if device != "cpu":
        # A paused device would block any launch that waited for it.
        binding = runner.setup(inputs).bind({k: ar.tensor(v, device) for k, v in inputs.items()})
        simulator.set("paused")
        run = binding.submit()
        simulator.set("paused", 0)
        np.testing.assert_allclose(run.wait()["last_hidden_state"].numpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax <axis = 1> (x)"),
        (11, "y = LogSoftmax(x)"),
        (11, "s = ReduceSum <axes = [0, 2]> (x) y = Squeeze <axes = [0]> (s)"),
        (11, "a, y = Split <axis = 2, split = [1, 3]> (x)"),
        (13, "s = Shape(x) y = ConstantOfShape <value = float[1] {2}> (s)"),
        (13, "r = Constant <value_ints = [0, -1]> () y = Reshape(x, r)"),
        (13, "r = Constant <value_ints = [2, 1, 1, 1]> () y = Expand(x, r)"),
        (13, "r = Constant <value_ints = [2, 1, 3]> () y = Tile(x, r)"),
        (13, "p = Constant <value_ints = [1, -1, 0, 0, 2, 1]> () y = Pad(x, p)"),
        (13, 'p = Constant <value_ints = [0, 1, 2, 0, 1, 3]> () y = Pad <mode = "reflect"> (x, p)'),
        (13, "s = Constant <value_ints = [-9]> () e = Constant <value_ints = [-99]> () "
             "m = Constant <value_ints = [-1]> () y = Slice(x, s, e, m, m)"),
        (13, "i = Constant <value = int64[2, 2] {0, -1, -1, 1}> () y = GatherND(x, i)"),
        (14, "y = Trilu <upper = 0> (x)"),
        (14, "a = Constant <value_int = 1> () y = CumSum <exclusive = 1, reverse = 1> (x, a)"),
        (18, "y = Flatten <axis = 2> (x)"),
        *((12, f"y = {name}(x)") for name in ("Selu", "Celu", "HardSigmoid", "Shrink")),
        (18, "y, z = Split <axis = 1, num_outputs = 2> (x)"),
        (18, "y = MeanVarianceNormalization <axes = [1]> (x)"),
        (18, "s = Shape(x) i = Constant <value_int = 2> () n = Gather(s, i) c = Greater(n, i) "
             "y = If <then_branch = t () => (float[a, b, 4] p) { p = Neg(x) }, "
             "else_branch = e () => (float[a, b, 4] q) { q = Abs(x) }> (c)"),
        (18, "k = Constant <value_ints = [2]> () y, i = TopK <axis = 1> (x, k)"),
        (18, "i = ArgMax <axis = 1, select_last_index = 1> (x) y = Cast <to = 1> (i)"),
    ],
)  # fmt: skip
def test_dynamic_shapes_and_older_opsets_match_onnx_runtime(device, rng, opset, body):
    model = parse(f"g (float[a, b, 4] x) => (y) {{ {body} }}", opset)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    session = onnxruntime.InferenceSession(model.SerializeToString())
    runner = ar.Runner(ar.from_onnx(model), device)
    for shape in [(2, 3, 4), (1, 5, 4)]:
        x = rng.standard_normal(shape, "float32")
        expected = session.run(None, {"x": x})[0]
        np.testing.assert_allclose(runner(x=x)["y"], expected, 1e-5, 1e-6, strict=True)


def test_local_functions_are_inlined():
    model = parse(
        "g (float[3, 4] x) => (float[3, 4] y) { y = local.Twice(x) }\n"
        '<domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }'
    )
    assert_same(ar.Runner(ar.from_onnx(model))(x=X)["y"], X * 2)


def test_a_function_keeps_its_default_attributes():
    model = parse(
        "g (float[2] x) => (float[2] y) { y = local.Leak(x) }\n"
        '<domain: "local", opset_import: ["": 18]> Leak <a: float = 0.5> (x) => (y) '
        "{ y = LeakyRelu <alpha: float = @a> (x) }"
    )
    assert ar.Runner(ar.from_onnx(model))(x=[-1, 2])["y"].tolist() == [-0.5, 2]
    assert not model.graph.node[0].attribute


@pytest.mark.parametrize(
    ("ports", "body", "inputs", "expected"),
    [
        (
            "float16[1, 2] x",
            "y = Gemm <alpha = 0.125, transB = 1> (x, x)",
            [[[256, 256]]],
            [[16384]],
        ),
        ("float16[1] x, float16[1] z", "y = Sum(x, x, z)", [[60000], [-60000]], [60000]),
        ("int32[2] x", "y = ReduceL2(x)", [[50000, 3]], [50000]),
        ("float[1] x, int64[1] z", "y = Pow(x, z)", [[-1], [2**24 + 1]], [-1]),
        (
            "float[1, 1, 2] x, float[1] s, float[1] b",
            "y = GroupNormalization <num_groups = 1, epsilon = 0.0> (x, s, b)",
            [[[[10000, 10001]]], [1], [0]],
            [[[-1, 1]]],
        ),
    ],
)
def test_intermediates_neither_overflow_nor_cancel(device, ports, body, inputs, expected):
    graph = ar.from_onnx(parse(f"g ({ports}) => (y) {{ {body} }}", 21))
    result = ar.Runner(graph, device)(dict(zip(graph.inputs, inputs, strict=True)))["y"]
    np.testing.assert_allclose(result, expected, 1e-6)


@pytest.mark.parametrize(
    ("body", "numbers", "message"),
    [
        ("y, z = Split(x, p)", [2, 2], "sizes that add up"),
        ("y, z = Split(x, p)", [-1, 6], "sizes that add up"),
        ("y, z = Split(x)", [0], "sizes that add up"),
        ("y = Tile(x, p)", [-1], "repeats of at least 0"),
        ("y = Pad(x, p)", [-3, -3], "pads that leave"),
        ("y = Range(p, p, p)", [0], "finite number of steps"),
    ],
)
def test_invalid_sizes_fail_the_run(device, body, numbers, message):
    model = parse(f"g (float[n] x, int64[{len(numbers)}] p) => (y) {{ {body} }}", 13)
    with pytest.raises(ar.Error, match=f"expected .*{message}"):
        ar.Runner(ar.from_onnx(model), device)(x=np.ones(5, "float32"), p=numbers)


@pytest.mark.parametrize("x", [np.float32(-2), np.float32([-30, -1, -1e-5, 0, 2, 200])], ids=str)
@pytest.mark.parametrize(
    "node",
    [
        *("Celu", "Celu <alpha = -1.0>", "Celu <alpha = 0.5>", "Elu <alpha = -2.0>", "Selu"),
        *("HardSigmoid", "HardSwish", "Mish", "Shrink", "Softplus", "Softsign", "ThresholdedRelu"),
    ],
)
def test_activations_of_scalars_and_of_negative_parameters(device, node, x):
    ports = "float[6]" if x.ndim else "float"
    model = parse(f"g ({ports} x) => ({ports} y) {{ y = {node}(x) }}")
    inputs = {"x": np.asarray(x)}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    actual = ar.Runner(ar.from_onnx(model), device)(inputs)["y"]
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(("node", "expected"), [("Div", [-2, 3]), ("Mod", [2, 1])])
def test_integer_division_by_zero_fails(device, node, expected):
    model = parse(f"g (int32[n] x, int32[n] w) => (int32[n] y) {{ y = {node}(x, w) }}")
    runner = ar.Runner(ar.from_onnx(model), device)
    assert_same(runner(x=[-7, 7], w=[3, 2])["y"], np.int32(expected))
    with pytest.raises(ar.Error, match=r"divisor.other.than.0"):
        runner(x=[-7, 7], w=[3, 0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, d)", "given float32 as A and float64 as B, expected the same type"),
        ("y = Concat <axis = 0> (x, x, d)", "expected the same type"),
        ("c = IsNaN(x) y = Where(c, x, d)", "expected the same type"),
        ("r = Sqrt(i) y = Cast <to = 1> (r)", "given int64 as X, for which it is not defined"),
        ("q = Div(i, i) y = Cast <to = 1> (q)", "a divisor other than 0"),
        ("y = Relu(x) y = Neg(x)", "makes 'y', but that name is already in use"),
        ("x = Relu(x) y = Neg(x)", "makes 'x'"),
        ("y, y = Split <num_outputs = 2> (x)", "makes 'y'"),
        ("y = Neg(d)", "is float64, but is declared as float32"),
    ],
)
def test_a_model_that_breaks_onnxs_rules_is_refused(body, message):
    weights = "<double[1] d = {1}, int64[1] i = {0}>"
    with pytest.raises(ar.Error, match=message):
        ar.from_onnx(parse(f"g (float[2] x) => (float[n] y) {weights} {{ {body} }}"))


@pytest.mark.parametrize(
    ("levels", "body", "last", "message"),
    [
        (30, "c = local.F{0}(a) b = local.F{0}(c)", "b = Relu(a)", "1,048,576 nodes"),
        (3000, "b = local.F{0}(a)", "b = Relu(a)", "100 levels"),
        (3, "b = local.F{0}(a)", "b = local.F1(a)", "calls itself"),
    ],
)
def test_functions_that_expand_without_end_are_refused(levels, body, last, message):
    bodies = [*(body.format(level + 1) for level in range(levels)), last]
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = "".join(f"{head} F{n} (a) => (b) {{ {x} }}\n" for n, x in enumerate(bodies))
    with pytest.raises(ar.Error, match=message):
        ar.from_onnx(parse("g (float[2] x) => (float[2] y) { y = local.F0(x) }\n" + functions))


def test_one_error_lists_everything_unsupported():
    model = parse(
        """g (float[1, 1, 4] x, string[2] s) => (float[1] y) {
        a = ImageDecoder(x)  b = ImageDecoder(a)  c = local.Odd(b)  d = Relu <shiny = 1> (c)
        y = Cast <to = 14> (d) }""",
        20,
    )
    with pytest.raises(ar.UnsupportedError) as caught:
        ar.from_onnx(model)
    for fact in ("STRING (input 's')", "'ImageDecoder_0' and 1 more", "Odd", "shiny", "COMPLEX64"):
        assert fact in str(caught.value)


@pytest.mark.parametrize(("opset", "message"), [(6, "older than 7"), (99, "too new")])
def test_other_opsets_are_refused(opset, message):
    with pytest.raises(ar.UnsupportedError, match=message):
        ar.from_onnx(parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset))


def test_node_names_reach_errors_and_dumps(saved, tmp_path):
    model = parse("g (float[3] x, int64 i) => (float y) { y = Gather(x, i) }")
    model.graph.node[0].name = "/embed/Gather"
    with pytest.raises(ar.Error, match=r"'/embed/Gather'.*index 5"):
        ar.Runner(ar.from_onnx(model))(x=[1, 2, 3], i=5)
    with ar.dump(tmp_path / "dump"):
        assert_same(ar.Runner(ar.from_onnx(saved), optimize=False)(x=X)["y"], np.maximum(X @ W, 0))
    assert list(steps_of(tmp_path / "dump")[0].glob("*_Layer/0_block.0.投影"))


def test_external_data_must_be_in_the_models_folder(saved, tmp_path):
    model = onnx.load(saved, "protobuf", load_external_data=False)
    with pytest.raises(ar.Error, match="give the model's path"):
        ar.from_onnx(model)
    shutil.move(saved.parent / "w", tmp_path / "w")
    with pytest.raises(ar.Error, match=r"Layer\.ONNX"):
        ar.from_onnx(saved)
    (saved.parent / "w").symlink_to(tmp_path / "w")
    with pytest.raises(ar.Error, match="link"):
        ar.from_onnx(saved)
    model.graph.initializer[0].external_data[0].value = "../w"
    saved.write_bytes(model.SerializeToString())
    with pytest.raises(ar.Error, match=r"\.\./w"):
        ar.from_onnx(saved)


def test_external_data_in_a_hugging_face_cache_is_read_through_its_link(saved, tmp_path):
    (saved.parent / "w").rename(tmp_path / "blob")
    (saved.parent / "w").symlink_to(tmp_path / "blob")
    saved.rename(tmp_path / "other blob")
    saved.symlink_to(tmp_path / "other blob")
    assert_same(ar.Runner(ar.from_onnx(saved))(x=X)["y"], np.maximum(X @ W, 0))


def test_a_damaged_file_is_an_error_or_a_graph(tmp_path, rng):
    whole, path, errors = layer().SerializeToString(), tmp_path / "m.onnx", []
    for turn in range(400):
        damaged = bytearray(whole[: turn if turn < len(whole) else None])
        if turn >= len(whole):
            damaged[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            ar.from_onnx(path)
        except ar.Error as error:
            errors.append(str(error))
    assert len(errors) > 200
    assert all("m.onnx" in error for error in errors)


@pytest.mark.parametrize("argument", ["in.npy", "x=in.npy", "in.npz", "in.BIN"])
def test_run_reads_each_kind_of_file(saved, tmp_path, monkeypatch, argument):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", np.asfortranarray(X))
    np.savez("in.npz", x=X)
    ar.save("in.BIN", X)
    done = cli("run", saved, argument, "-o", "out.npz")
    assert (done.returncode, done.stdout) == (0, "y: float32[3, 2]\n")
    assert_same(np.load("out.npz")["y"], np.maximum(X @ W, 0))


def test_run_dumps_and_profiles(saved, tmp_path, device):
    np.save(tmp_path / "x.npy", X)
    options = ["--dump", tmp_path / "dump", "--profile", tmp_path / "trace.json", "--json"]
    done = cli("run", saved, tmp_path / "x.npy", "--device", device, *options)
    assert json.loads(done.stdout) == {"outputs": {"y": {"dtype": "float32", "shape": [3, 2]}}}
    assert "compute ms" in done.stderr
    assert len(steps_of(tmp_path / "dump")) == 1
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_plan_shows_a_model_or_a_decoder(saved, tmp_path):
    assert (
        "[5, 4]"
        in json.loads(cli("plan", saved, "--dim", "n=5", "--json").stdout)["tasks"][0]["info"]
    )
    assert "n=1" in cli("plan", saved).stderr
    write_model(tmp_path / "decoder")
    assert cli("plan", tmp_path / "decoder", "--dim", "tokens=3").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "x"),
        (["run", "z=in.npy"], "NAME=FILE for one of ['x']"),
        (["run", "absent.npy"], "absent.npy cannot be read"),
        (["run", "text.npy"], "text.npy cannot be read"),
        (["run", "wide.npy"], "float64"),
        (["run", "wide.npy", "wide.npy"], "a second time"),
        (["plan", "--dim", "m=2"], "expected one of ['n']"),
        (["plan", "--dim", "n=two"], "batch=4"),
    ],
)
def test_bad_arguments_get_a_message(saved, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    np.save("wide.npy", X.astype("float64"))
    (tmp_path / "text.npy").write_text("1,2")
    done = cli(arguments[0], saved, *arguments[1:])
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)
    assert message in done.stderr
