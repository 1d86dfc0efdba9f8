import inspect
import re

import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import assert_same


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def test_named_dimensions_are_followed_where_they_can_be():
    g = ar.Graph("G")
    x, y = g.input("x", ("n", 6), "float32"), g.input("y", ("m", 1), "float32")
    assert (x.reshape(-1, 2, 3).shape, x.reshape("n", -1, 2).shape) == (("n", 2, 3), ("n", 3, 2))
    assert (x.reshape(-1).shape, x[1:].shape, (x + y).shape) == ((None,), (None, 6), (None, 6))
    assert (x @ x.T).shape == ("n", "n")


def test_nodes_have_atb_ids_and_their_python_line(device):
    g = ar.Graph("Block")
    x = g.input("x", (2, 2), "float32")
    h = ops.rms_norm(x, np.ones(2, "float32"), eps=0.5)
    with g.scope("Mlp"), g.stream(2):
        h = ops.silu(h).reshape(2, 2)
        h, line = h @ x, this_line()
    g.output("y", h + x)
    first, second = ar.Runner(g, device), ar.Runner(g, device)
    number = second.nodes[0].id[0]
    assert first.nodes[0].id == (number - 1, 0)
    assert second.name == f"BlockRunner_{number}"
    assert [node.path for node in second.nodes] == [
        f"{number}_Block/0_RmsNormOperation",
        f"{number}_Block/1_Mlp/0_ActivationOperation",
        f"{number}_Block/1_Mlp/1_LinearOperation",
        f"{number}_Block/2_ElewiseOperation",
    ]
    linear = second.nodes[2]
    assert (linear.name, linear.stream, linear.source) == (f"LinearOperation_{number}_1_1", 2, line)
    assert second.nodes[0].params == {"eps": 0.5}


def test_an_error_names_operator_scope_line_and_shapes():
    g = ar.Graph("Block")
    x = g.input("x", ("n", 64), "float32")
    with g.scope("Mlp"), pytest.raises(ar.Error) as caught:
        _ = (line := this_line()), x @ np.ones((32, 8), "float32")
    assert str(caught.value) == (
        f"MatMul in Block/Mlp ({line}): given float32[n, 64], float32[32, 8]: "
        "the inner lengths of input and weight must be equal, but are 64 and 32"
    )


def test_a_mismatch_of_dynamic_shapes_is_found_at_setup(device):
    g = ar.Graph("G")
    total, line = g.input("x", "n", "int32") + g.input("y", "m", "int32"), this_line()
    g.output("z", total)
    runner = ar.Runner(g, device)
    with pytest.raises(ar.Error, match=rf"Elewise.*{re.escape(line)}.*int32\[2\], int32\[3\]"):
        runner(x=[1, 2], y=[1, 2, 3])
    assert runner(x=[1, 2], y=[5])["z"].tolist() == [6, 7]


MISTAKES = [
    (lambda g, x: g.input("x", (), "int8"), "input 'x': the name is already in use"),
    (lambda g, x: g.input("a", (-1,), "int8"), "cannot have length -1"),
    (lambda g, x: g.input("a", (None,), "int8"), "expected integers and names"),
    (lambda g, x: g.input("a", (2.5,), "int8"), "expected integers and names"),
    (lambda g, x: g.input("a", (1,) * 9, "int8"), "at most 8 axes"),
    (lambda g, x: g.input("a", (), "float33"), "given dtype 'float33'"),
    (lambda g, x: g.input("a", (), "complex64"), "do not compute in complex64"),
    (lambda g, x: g.input(3, (), "int8"), "given the name 3"),
    (lambda g, x: g.constant("a", ["text"]), "constant 'a'.*not numbers"),
    (lambda g, x: g.constant("a", [[1], [1, 2]]), "constant 'a'"),
    (lambda g, x: g.variable("a", np.ones(3), (4,)), "does not have the declared shape"),
    (lambda g, x: g.output("y", np.ones(3)), "output 'y': given a ndarray"),
    (lambda g, x: g.stream(64).__enter__(), "expected 0 to 63"),
    (lambda g, x: g.scope("").__enter__(), "1 to 128 bytes"),
    (lambda g, x: x + ar.Graph("Other").input("x", (), "float32"), "another graph"),
    (lambda g, x: x + "text", "add.*not numbers"),
    (lambda g, x: x.astype("uint8") + 300, "given 300, expected uint8"),
    (lambda g, x: x + np.ones(3), "do not broadcast"),
    (lambda g, x: bool(x > 0), "no contents"),
    (lambda g, x: ops.tanh(np.ones(3)), "at least one value of a graph"),
    (lambda g, x: ops.softmax(x, 2), "axis 2 is out of range for 2 axes"),
    (lambda g, x: ops.softmax(x, "last"), "Softmax.*last"),
    (lambda g, x: ops.softmax(x.astype("int32")), "floating-point dtype, not int32"),
    (lambda g, x: ops.rms_norm(x, np.ones(4)), "weight must be float32, not float64"),
    (lambda g, x: ops.rms_norm(x, x), "weight must have 1 axes"),
    (lambda g, x: ops.rms_norm(x, x[0], float("nan")), "rms_norm.*nan"),
    (lambda g, x: x.sum((0, -2)), "repeat an axis"),
    (lambda g, x: x.reshape(3, 3), "8 and 9"),
    (lambda g, x: x.reshape(-1, -1), "only one length can be -1"),
    (lambda g, x: x.reshape("k", -1), 'no input has a dimension "k"'),
    (lambda g, x: x.transpose(0), "must list all 2 axes"),
    (lambda g, x: x[2], "index 2 is out of range for an axis of 2"),
    (lambda g, x: x[::0], "step of a slice cannot be 0"),
    (lambda g, x: x[0, 0, 0], "too many indices"),
    (lambda g, x: x[x > 0], "given bool indices"),
    (lambda g, x: x[[True, False]], "given bool indices"),
    (lambda g, x: x[0.5], "given float64 indices"),
    (lambda g, x: ops.split(x, 3, 1), "does not split into 3"),
    (lambda g, x: ops.concatenate([x, x.T]), "other axes must be equal"),
    (lambda g, x: ops.assign(x, x + 1), "must be a variable"),
    (lambda g, x: ops.assign(v := g.variable("v", np.ones(2)), v), "pass a copy"),
    (lambda g, x: ar.Runner(g), "computes nothing"),
    (lambda g, x: ar.Runner("G"), "expected a Graph"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_and_the_graph_stays_usable(mistake, message):
    g = ar.Graph("G")
    x = g.input("x", (2, 4), "float32")
    with pytest.raises(ar.Error, match=message):
        mistake(g, x)
    g.output("y", -x)
    assert (ar.Runner(g)(x=np.ones((2, 4), "float32"))["y"] == -1).all()


def test_scopes_nest_to_a_limit():
    g = ar.Graph("G")
    scopes = [g.scope("S") for _ in range(33)]
    for scope in scopes[:32]:
        scope.__enter__()
    with pytest.raises(ar.Error, match="at most 32 deep"):
        scopes[32].__enter__()


def test_outputs_are_separate_arrays_even_if_they_are_one_value(device):
    g = ar.Graph("G")
    x, weights = g.input("x", 2, "int32"), np.array([7, 8], "int32")
    doubled, w = x * 2, g.constant("w", weights)
    for name, value in {"x": x, "w": w, "a": doubled, "b": doubled.reshape(2, 1)}.items():
        g.output(name, value)
    weights[:] = 0
    runner, data = ar.Runner(g, device), np.array([1, 2], "int32")
    first = runner(x=data)
    assert_same(first["b"], np.array([[2], [4]], "int32"))
    for array in (first["x"], first["w"], first["b"]):
        array[:] = -1
    assert (data.tolist(), first["a"].tolist()) == ([1, 2], [2, 4])
    assert runner(x=data)["w"].tolist() == [7, 8]
