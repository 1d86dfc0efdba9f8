import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import DTYPES, FLOATS, assert_close, assert_same, evaluate, random_array, softmax

AXES = [None, 0, 1, -1, (0, 1), (0, 2), (2, 1), ()]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["sum", "mean", "prod", "max", "min", "any", "all"])
def test_reductions(device, rng, name, dtype):
    x = random_array(rng, (3, 4, 2), dtype)
    cases = [(axis, keepdims) for axis in AXES for keepdims in (False, True)]
    results = evaluate(
        device, lambda x: [getattr(ops, name)(x, a, keepdims=k) for a, k in cases], x
    )
    for actual, (axis, keepdims) in zip(results, cases, strict=True):
        expected = getattr(np, name)(x, axis, keepdims=keepdims)
        if actual.dtype in FLOATS:
            assert actual.dtype == (dtype if dtype in FLOATS else expected.dtype)
            exact = getattr(np, name)(x.astype("float64"), axis, keepdims=keepdims)
            assert_close(actual, exact.astype(actual.dtype), scale=4)
        else:
            assert_same(actual, expected)


@pytest.mark.parametrize("shape", [(1_000_003,), (3, 70_001), (70_001, 3), (2, 700, 1100)])
def test_long_sums_do_not_drift(device, rng, shape):
    x = rng.random(shape, dtype="float32")
    results = evaluate(device, lambda x: [x.sum(axis) for axis in range(len(shape))] + [x.max()], x)
    for axis, actual in enumerate(results[:-1]):
        np.testing.assert_allclose(actual, x.sum(axis, dtype="float64"), rtol=1e-6)
    assert results[-1] == x.max()


def test_half_types_accumulate_in_float32(device):
    ones = np.ones((8192, 2), "float16")
    columns, mean = evaluate(device, lambda x: [x.sum(0), (x * 100).mean()], ones)
    assert (columns.tolist(), mean) == ([8192, 8192], 100)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_positions_take_the_first_of_equals(device, rng, name, dtype):
    x = rng.integers(0, 3, (4, 5, 6)).astype(dtype)
    axes = [None, 0, 1, -1]
    results = evaluate(device, lambda x: [getattr(ops, name)(x, axis) for axis in axes], x)
    for actual, axis in zip(results, axes, strict=True):
        assert_same(actual, getattr(np, name)(x, axis))


@pytest.mark.parametrize("place", [0, 40, 999])
def test_nan_spreads(device, rng, place):
    x = random_array(rng, 1000, "float32")
    x[place] = np.nan
    *extremes, first, last, normalised = evaluate(
        device, lambda x: [x.max(), x.min(), x.argmax(), x.argmin(), ops.softmax(x)], x
    )
    assert np.isnan(extremes).all()
    assert np.isnan(normalised).all()
    assert first == last == place


def test_empty_axes(device):
    x = np.zeros((2, 0), "float32")
    total, product, mean, most, normalised = evaluate(
        device, lambda x: [x.sum(1), ops.prod(x, 1), x.mean(1), x.max(0), ops.softmax(x)], x
    )
    assert (total.tolist(), product.tolist()) == ([0, 0], [1, 1])
    assert np.isnan(mean).all()
    assert (most.shape, normalised.shape) == ((0,), (2, 0))
    with pytest.raises(ar.Error, match="axis 1 is empty"):
        evaluate(device, lambda x: x.max(1), x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 17), -1), ((3, 4, 5), 0), ((3, 4, 5), -2), ((70, 1300), 1), ((1,), 0)]
)
def test_softmax(device, rng, dtype, shape, axis):
    x = (random_array(rng, shape, "float32") + 100).astype(dtype)
    x.flat[1:2] = -np.inf
    expected = softmax(x.astype("float64"), axis).astype(dtype)
    assert_close(evaluate(device, lambda x: ops.softmax(x, axis), x), expected, scale=0.1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(3,), (2, 3, 65), (70, 1300)])
def test_norms(device, rng, dtype, shape):
    arrays = [random_array(rng, s, dtype) for s in (shape, shape[-1], shape[-1])]
    arrays[0] = (arrays[0].astype("float64") * 300 + 100).astype(dtype)
    rms, layer = evaluate(
        device, lambda x, w, b: [ops.rms_norm(x, w, 0.5), ops.layer_norm(x, w, b, 0.5)], *arrays
    )
    x, weight, bias = (array.astype("float64") for array in arrays)
    assert_close(rms, x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.5) * weight)
    centred = x - x.mean(-1, keepdims=True)
    assert_close(layer, centred / np.sqrt(x.var(-1, keepdims=True) + 0.5) * weight + bias)
