import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import DTYPES, assert_same, evaluate, graph_of, random_array
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices


def rearrangements(xp, x):
    return [
        x.T,
        x.transpose(1, 2, 0),
        xp.swapaxes(x, 0, -1),
        x.reshape(4, -1),
        xp.squeeze(xp.expand_dims(x, (0, -1))),
        xp.broadcast_to(x[:, :1], (5, 2, 3, 4)),
        xp.concatenate([x, x[:, :0], x[:, 1:]], axis=1),
        xp.stack([x, x[::-1]], axis=-1),
        *xp.split(x, 2, axis=2),
        *xp.split(x, [1, 7], axis=1),
        xp.take(x, [[2, -3], [0, 0]], axis=1),
        xp.take(x, 13),
        x[..., [3, 0]],
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rearranging(device, rng, dtype):
    x = random_array(rng, (2, 3, 4), dtype)
    results = evaluate(device, lambda x: rearrangements(ops, x), x)
    for actual, expected in zip(results, rearrangements(np, x), strict=True):
        assert_same(actual, expected)


def test_rearranging_on_several_cores(device, rng):
    def function(xp, x):
        rows = np.arange(49, -50, -1)
        return [
            x.transpose(2, 0, 1),
            x[::-1, 3:, ::2],
            xp.concatenate([x, x], 1),
            x[rows],
            xp.copy(x),
        ]

    x = random_array(rng, (50, 70, 90), "float32")
    results = evaluate(device, lambda x: function(ops, x), x)
    for actual, expected in zip(results, function(np, x), strict=True):
        assert_same(actual, expected)


@given(st.data())
def test_indexing_follows_numpy(device, data):
    shape = data.draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    key = data.draw(basic_indices(shape, allow_newaxis=True, max_dims=6))
    x = np.arange(np.prod(shape, dtype=int), dtype="int32").reshape(shape)
    assert_same(evaluate(device, lambda x: x[key], x), x[key])


def test_slices_far_past_the_ends(device):
    x, huge = np.arange(5), 2**63 - 1
    for key in [slice(-huge, huge), slice(huge, -huge, -2), slice(1, None, huge), slice(3, 1)]:
        assert_same(evaluate(device, lambda x, key=key: x[key], x), x[key])


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_fails_the_run(device, index):
    with pytest.raises(ar.Error, match=rf"GatherOperation.*index {index} .* axis of 3"):
        evaluate(device, lambda x, i: x[i], np.ones(3, "float32"), np.array([0, index]))


def test_views_have_no_task_and_no_memory(device):
    x = np.arange(6, dtype="float32")
    g = graph_of(lambda x: (-ops.expand_dims(x.reshape(2, 3), 0)).reshape(3, 2), x)
    plan = ar.Runner(g, device).setup()
    assert [task.info for task in plan.tasks] == [
        "Neg IN[DT_FLOAT ND[1, 2, 3]] OUT[DT_FLOAT ND[1, 2, 3]]"
    ]
    assert plan.intermediate_size == 0
    assert_same(plan.execute(x0=x)["y0"], -x.reshape(3, 2))
