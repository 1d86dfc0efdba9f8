"""The names of the written graph hold for the one that runs."""

import json
import logging
import shutil

import ascend_runner as ar
import numpy as np
import onnx
import pytest
from ascend_runner import ops
from helpers import assert_close, cli

X = np.random.default_rng(1).standard_normal((4, 8), dtype="float32")
W = np.random.default_rng(2).standard_normal((8, 8), dtype="float32")


def layer(weight=W):
    """Its `Mlp` is a transpose, a product, a sum, a sigmoid and a product."""
    g = ar.Graph("Layer")
    x = g.input("x", ("n", 8), "float32")
    ops.exp(x)
    with g.scope("Mlp"):
        h = x @ g.constant("w", weight).T + g.constant("b", weight[0])
        h = h * ops.sigmoid(h)
    g.output("y", ops.softmax(h))
    return g


def dumped(path, runner, **choices):
    with ar.dump(path, **choices):
        runner(x=X)
    return ar.open_dump(path)


def tails(items):
    return [item.path.partition("_Layer/")[2] for item in items]


def test_a_fused_node_has_the_id_of_its_last_member_and_no_other_id_moves(tmp_path):
    runner = ar.Runner(layer())
    with ar.profile() as profile:
        dump = dumped(tmp_path, runner)
    running = ["1_Mlp/4_LinearActivationOperation", "2_SoftmaxOperation"]
    assert tails(dump) == tails(runner.setup(x=X).tasks) == tails(profile.tasks) == running
    assert tails(runner.nodes) == tails(ar.Runner(layer(), optimize=False).nodes)
    members = [x.partition("_Layer/")[2] or x for x in dump[0].params["fused"]]
    assert members == tails(runner.nodes)[1:6]
    assert [x.source_name for x in dump[0].tensors] == ["x", "w", "b", None]


@pytest.mark.parametrize("member", range(1, 6))
def test_selecting_a_member_takes_its_fused_node(tmp_path, member):
    runner = ar.Runner(layer())
    node = runner.nodes[member]
    choices = {"ids": "_".join(map(str, node.id)), "paths": node.path}
    for key, value in choices.items():
        assert tails(dumped(tmp_path / key, runner, **{key: value})) == [
            "1_Mlp/4_LinearActivationOperation"
        ]


def test_selecting_a_removed_node_says_how_to_run_it(tmp_path):
    with pytest.raises(ar.Error, match="optimize=False"):
        dumped(tmp_path, ar.Runner(layer()), names="Exp")


def test_parameters_of_fused_folded_and_shared_nodes_can_be_set(device):
    g = ar.Graph()
    x, ones = g.input("x", (4, 8), "float32"), np.ones(8, "float32")
    normed = ops.rms_norm(x + x, ones)
    folded = ops.softmax(g.constant("w", W[:4]), 0)
    twins = [ops.softmax(x, 0) for _ in range(2)]
    g.output("y", normed + folded + twins[0] * 3 + twins[1])
    runner = ar.Runner(g, device)
    before = runner.setup()
    runner.set_params(normed, eps=2.0)
    runner.set_params(folded, axis=1)
    runner.set_params(twins[1], axis=1)

    def expected(eps, axis):
        by = [
            np.exp(z) / np.exp(z).sum(at, keepdims=True)
            for z, at in ((W[:4], axis), (X, 0), (X, axis))
        ]
        return 2 * X / np.sqrt((4 * X * X).mean(1, keepdims=True) + eps) + by[0] + 3 * by[1] + by[2]

    assert_close(runner(x=X)["y"], expected(2, 1), 4)
    assert_close(before.execute(x=X)["y"], expected(1e-5, 0), 4)


def test_an_error_has_fields_and_the_written_name(device):
    g = ar.Graph("Pick")
    x, at = g.input("x", 3, "float32"), g.input("at", 1, "int64")
    ops.exp(x)
    g.output("y", ops.take(x * 1, at, 0))
    runner = ar.Runner(g, device)
    with pytest.raises(ar.Error) as caught:
        runner(x=[1, 2, 3], at=[7])
    error, node = caught.value, runner.nodes[2]
    assert (error.operator, error.path) == (node.name, node.path)
    assert error.reason.startswith("index 7")
    with pytest.raises(ar.Error) as caught:
        x + np.ones(2, "float32")
    assert caught.value.source.startswith(__file__)
    assert (ar.Error("plain").operator, ar.Error("plain").reason) == (None, None)


def test_a_shape_error_names_the_written_operator():
    g = ar.Graph()
    x, bias = g.input("x", (2, "k"), "float32"), g.input("bias", "m", "float32")
    g.output("y", ops.relu(x @ W + bias))
    runner = ar.Runner(g)
    with pytest.raises(ar.Error, match=f"{runner.nodes[0].name} "):
        runner.setup(x=(2, 5), bias=8)


def test_a_fault_inside_a_fused_node_is_found_from_either_side(tmp_path):
    dumped(tmp_path / "plain", ar.Runner(layer(), optimize=False))
    (fused, _) = dumped(tmp_path / "fused", ar.Runner(layer()))
    # The released format has no notes.
    for notes in tmp_path.glob("plain/**/*.graph.json"):
        notes.unlink()
    assert ar.compare(tmp_path / "plain", tmp_path / "fused").status == 0
    (output,) = tmp_path.glob("fused/**/4_Lin*/after/*.bin")
    spoiled = fused.outputs[0].array + 1
    output.unlink()
    ar.save(output, spoiled)
    assert ar.compare(tmp_path / "plain", tmp_path / "fused").first_divergence == fused.path
    assert ar.replay(tmp_path / "fused").first_wrong == fused.path
    shutil.rmtree(output.parents[1])
    assert ar.compare(tmp_path / "plain", tmp_path / "fused").counts["unpaired"] > 0


def test_the_log_lists_changes_and_bisection_stops_at_each(caplog):
    with caplog.at_level(logging.DEBUG, "ascend_runner"):
        ar.Runner(layer())
    count = caplog.text.count("change ")
    assert "fused as SiLU" in caplog.text
    runners = [ar.Runner(layer(), max_changes=n) for n in range(count + 1)]
    assert [len(runner.setup(x=X).tasks) for runner in runners] == [7, 6, 5, 4, 3, 2]
    for runner in runners:
        assert_close(runner(x=X)["y"], runners[0](x=X)["y"], 10)
    with pytest.raises(ar.Error, match="max_changes: given -1"):
        ar.Runner(layer(), max_changes=-1)


def test_the_command_line_and_the_names_of_the_source_model(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[2] x) => (float[2] y) <float[2] scale = {1, 2}> {
            s = Sigmoid(x)  t = Mul(x, s)  y = Mul(t, scale) }""")
    model.graph.node[2].name = "/block/Mul"
    onnx.save(model, path := tmp_path / "m.onnx")
    plans = [json.loads(cli("plan", path, "--json", *x).stdout) for x in ([], ["--no-optimize"])]
    assert [len(plan["tasks"]) for plan in plans] == [1, 3]
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    assert (
        cli("run", path, tmp_path / "x.npy", "--no-optimize", "--dump", tmp_path / "d").returncode
        == 0
    )
    last = ar.open_dump(tmp_path / "d").roots[0].children[2]
    assert last.source_name == "/block/Mul"
    assert last.children[0].tensors[1].source_name == "scale"
