import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops

pytestmark = pytest.mark.interleaved


def counter():
    g = ar.Graph("Counter")
    total = g.variable("total", np.zeros(2, "int32"))
    g.output("before", total)
    total += ops.take(np.array([1, 10], "int32"), g.input("pick", (), "int32"))
    g.output("after", total)
    return g


def test_state_lasts_between_runs_and_is_each_runners_own(device):
    g = counter()
    runner, other = ar.Runner(g, device), ar.Runner(g, device)
    runner(pick=0)
    outputs = runner(pick=1)
    assert (outputs["before"].tolist(), outputs["after"].tolist()) == ([1, 1], [11, 11])
    assert other.variables["total"].numpy().tolist() == [0, 0]
    runner.variables["total"].copy_from([5, 6])
    assert runner(pick=0)["after"].tolist() == [6, 7]


def test_runners_can_share_a_variable(device):
    runners = [ar.Runner(counter(), device) for _ in range(2)]
    runners[1].set_variable("total", runners[0].variables["total"])
    for turn in range(200):
        runners[turn % 2].setup().submit(pick=turn % 2)
    assert runners[0].variables["total"].numpy().tolist() == [1100, 1100]


def test_a_variable_can_be_replaced_along_its_named_dimensions(device):
    g = ar.Graph("Log")
    rows = g.variable("rows", np.zeros((1, 2), "float32"), ("capacity", 2))
    ops.index_copy(rows, g.input("at", 1, "int64"), g.input("row", (1, 2), "float32"))
    runner = ar.Runner(g, device)
    small = runner.setup()
    runner.set_variable("rows", np.ones((3, 2), "float32"))
    runner(at=[-2], row=[[5, 6]])
    assert runner.variables["rows"].numpy().tolist() == [[1, 1], [5, 6], [1, 1]]
    with pytest.raises(ar.Error, match=r'variable "rows": given float32\[3, 2\], but the plan'):
        small.execute(at=[0], row=[[5, 6]])
    with pytest.raises(ar.Error, match=r'variable "rows".*expected float32\[capacity, 2\]'):
        runner.set_variable("rows", np.ones((3, 3), "float32"))


def test_a_view_of_a_variable_sees_updates_and_a_copy_does_not(device):
    g = ar.Graph("G")
    state = g.variable("state", np.ones(2, "float32"))
    view, copy = state.reshape(1, 2), ops.copy(state)
    ops.assign(state, 7)
    g.output("view", view)
    g.output("copy", copy)
    outputs = ar.Runner(g, device)()
    assert (outputs["view"].tolist(), outputs["copy"].tolist()) == ([[7, 7]], [1, 1])


def test_indexing_a_variable_copies_it_and_updates_keep_its_dtype(device):
    g = ar.Graph("G")
    state = g.variable("state", np.ones(2, "float16"))
    whole = state[:]
    whole *= 5
    state += np.ones(2, "float32")
    g.output("whole", whole)
    g.output("state", state)
    outputs = ar.Runner(g, device)()
    assert (outputs["whole"].tolist(), outputs["state"].tolist()) == ([5, 5], [2, 2])


def test_an_updated_variable_cannot_also_be_an_input(device):
    g = ar.Graph("G")
    ops.assign(g.variable("state", np.ones(2, "float32")), g.input("x", 2, "float32"))
    runner = ar.Runner(g, device)
    with pytest.raises(ar.Error, match=r'variable "state" is written.*input "x"'):
        runner(x=runner.variables["state"])


def test_a_lost_update_is_reported_once_and_then_the_runner_goes_on(device):
    runner = ar.Runner(counter(), device)
    runner.setup().submit(pick=9)
    with pytest.raises(ar.Error, match=r"earlier run, which failed.*index 9"):
        runner(pick=0)
    runner.variables["total"].copy_from([0, 0])
    with pytest.raises(ar.Error, match="index 9"):
        runner(pick=9)
    assert runner(pick=0)["before"].shape == (2,)
