import itertools

import ascend_runner as ar
import numpy as np
import pytest
from helpers import assert_same, steps_of

pytestmark = pytest.mark.interleaved

X = np.int32([1, 2, 3, 4])
DIRECTIONS = list(itertools.product([True, False], repeat=2))


@pytest.mark.parametrize(("from_host", "to_host"), DIRECTIONS)
def test_a_copy_moves_the_sources_size_if_it_fits(device, from_host, to_host):
    """Defect 16: GE moves the target's length, which reads too much or cuts the result."""

    def place(array, on_host):
        return array.copy() if on_host else ar.tensor(array, device)

    target = place(np.full(6, -1, "int32"), to_host)
    assert ar.copy(place(X, from_host), into=target) is target
    ar.copy(place(X[:0], from_host), into=target)
    for source, message in (
        (np.zeros(7, "int32"), "28 bytes, but the target holds 24"),
        (X / 2, "float64"),
    ):
        with pytest.raises(ar.Error, match=message):
            ar.copy(place(source, from_host), into=target)
    assert np.asarray(target).tolist() == [1, 2, 3, 4, -1, -1]


def test_a_copy_needs_a_target_of_its_own(device):
    tensor, array = ar.tensor(X, device), X.copy()
    for source, target in (
        (tensor, tensor),
        (array[:2], array[1:]),
        (X, None),
        (X, [0] * 4),
        (X[:2], array[::2]),
    ):
        with pytest.raises(ar.Error, match="copy"):
            ar.copy(source, into=target)


@pytest.mark.parametrize(("from_host", "to_host"), DIRECTIONS)
def test_a_copy_is_a_node_on_any_stream(device, from_host, to_host, tmp_path):
    g = ar.Graph()
    source = g.variable("source", X, ["n"], host=from_host)
    target = g.variable("target", np.full(6, -1, "int32"), host=to_host)
    with g.stream(1):
        ar.copy(ar.copy(source) * 2, into=source)
    with g.stream(2):
        ar.copy(source, into=target)
    g.output("y", ar.copy(target) + 1)
    runner = ar.Runner(g, device)
    plan = runner.setup()
    assert plan.host_syncs == []
    assert plan.tasks[0].info == "MemcpyAsync IN[DT_INT32 ND[4]] OUT[DT_INT32 ND[4]]"
    binding = plan.bind()
    for _ in range(4):
        binding.submit()
    assert runner.variables["target"].numpy().tolist() == [*(X * 16), -1, -1]
    assert runner.variables["target"].device == ("cpu" if to_host else device)

    runner.set_variable("source", X[:2])
    with ar.dump(tmp_path):
        assert runner()["y"].tolist() == [3, 5, 49, 65, 0, 0]
    before = steps_of(tmp_path)[0] / runner.nodes[3].path / "before"
    assert_same(ar.load(before / "intensor1.bin").array, X[:2] * 2)

    runner.set_variable("source", np.zeros(7, "int32"))
    with pytest.raises(ar.Error, match=r"MemcpyAsyncOperation.*28 bytes, but the target holds 24"):
        runner.setup()


def test_only_copies_reach_the_host():
    g = ar.Graph()
    on_host, x = g.variable("v", X, host=True), g.input("x", 4, "int32")
    for use in lambda: on_host + 1, lambda: g.output("y", on_host.reshape(2, 2)):
        with pytest.raises(ar.Error, match=r"is on the host; ar.copy"):
            use()
    for into in x, X.copy():
        with pytest.raises(ar.Error, match="variable"):
            ar.copy(x + 1, into=into)
