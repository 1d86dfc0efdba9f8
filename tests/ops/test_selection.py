"""Sorting, selecting and parameters that come from values, against NumPy."""

import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import DTYPES, assert_same, evaluate, random_array

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_dtype
def test_sorting_is_stable(device, rng, dtype):
    x = random_array(rng, (5, 40), "int8").astype(dtype)
    for axis in (0, -1, None):
        values, order = evaluate(device, lambda v, a=axis: (ops.sort(v, a), ops.argsort(v, a)), x)
        assert_same(values, np.sort(x, axis))
        assert_same(order, np.argsort(x, axis, stable=True))


def test_nan_is_the_largest_and_is_one_unique_value(device):
    x = np.array([2, np.nan, -np.inf, 2, np.nan, np.inf], "float32")
    assert evaluate(device, lambda v: ops.top_k(v, 4), x)[1].tolist() == [1, 4, 5, 0]
    expected = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    for pair in zip(evaluate(device, ops.unique, x), expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("shape", [(7,), (3, 4, 2), (2, 0)])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_nonzero(device, rng, shape, share):
    x = (rng.random(shape) < share) * np.float32(-2)
    assert_same(evaluate(device, lambda v: ops.stack(ops.nonzero(v)), x), np.stack(np.nonzero(x)))


@each_dtype
def test_take_along_axis_and_scatter(device, rng, dtype):
    x, updates = random_array(rng, (3, 5), dtype), random_array(rng, (3, 2), dtype)
    at = np.array([[0, -1], [3, 1], [2, 4]])
    assert_same(evaluate(device, ops.take_along_axis, x, at), np.take_along_axis(x, at, 1))
    expected = x.copy()
    np.put_along_axis(expected, at, updates, 1)
    assert_same(evaluate(device, ops.scatter, x, at, updates), expected)


def test_an_index_out_of_range_fails_the_run(device):
    x, at = np.zeros((1, 3), "float32"), np.array([[3]])
    with pytest.raises(ar.Error, match=r"index 3 .* out of range for an axis of 3"):
        evaluate(device, lambda v, i: ops.scatter(v, i, v[:, :1]), x, at)


@pytest.mark.parametrize("dtype", ["int8", "bool", "float32"])
def test_cumsum(device, rng, dtype):
    x = random_array(rng, (3, 50), "int8").astype(dtype)
    for axis in (0, -1, None):
        assert_same(evaluate(device, lambda v, a=axis: ops.cumsum(v, a), x), np.cumsum(x, axis))


@pytest.mark.parametrize("bounds", [(0, 5, 1), (7, -3, -3), (4, 2, 1), (0.5, 2.0, 0.25)])
def test_arange(device, bounds):
    assert_same(evaluate(device, ops.arange, *map(np.array, bounds)), np.arange(*bounds))


@pytest.mark.parametrize(
    "function",
    [
        lambda lib, x, n: lib.reshape(x, [n, -1]),
        lambda lib, x, n: lib.broadcast_to(x, [n, 4, 6]),
        lambda lib, x, n: x[n:, ::n],
        lambda lib, x, n: lib.sum(x, n - 1),
        lambda lib, x, n: lib.cumsum(x, n - 2),
        lambda lib, x, n: lib.expand_dims(x, n - 1),
    ],
)
def test_parameters_may_be_values(device, function):
    x = np.arange(24, dtype="float32").reshape(4, 6)
    actual = evaluate(device, lambda v, n: function(ops, v, n), x, np.array(2, "int32"))
    assert_same(actual, function(np, x, 2))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.reshape(x, x[0]), "expected integers"),
        (lambda x: ops.reshape(x, ops.flatnonzero(x)), "leaves the rank unknown"),
        (lambda x: ops.reshape(x, [ops.shape(x), 1]), "where one number is expected"),
        (lambda x: ops.arange(0, x[0, 0], 0), "step of 0"),
        (lambda x: ops.top_k(x, 4), "only 3 elements"),
    ],
)
def test_bad_parameters_are_named(function, message):
    with pytest.raises(ar.Error, match=message):
        function(ar.Graph().input("x", (2, 3), "float32"))
