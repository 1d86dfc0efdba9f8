import itertools
import math

import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import BF16, DTYPES, FLOATS, assert_close, assert_same, evaluate, random_array
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

erf = np.vectorize(math.erf)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-6, 80.0, -80.0, 1e4, np.inf, -np.inf, np.nan]
SMOOTH = {
    **{
        name: getattr(np, name)
        for name in ["sqrt", "exp", "log", "sin", "cos", "tanh", "reciprocal"]
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
}
EXACT_UNARY = "negative absolute sign floor ceil rint square logical_not isnan isinf isfinite"
EXACT_BINARY = (
    "add subtract multiply divide floor_divide remainder maximum minimum equal not_equal less "
    "less_equal greater greater_equal logical_and logical_or logical_xor"
)


def edge_values(rng, dtype):
    if dtype in FLOATS:
        edges = SPECIAL
    else:
        edges = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    return np.concatenate([np.array(edges, dtype), random_array(rng, 37, dtype)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_functions(device, rng, name, dtype):
    x = np.concatenate([edge_values(rng, dtype), random_array(rng, 1000, dtype)])
    expected = SMOOTH[name](x.astype("float64")).astype(dtype)
    assert_close(evaluate(device, getattr(ops, name), x), expected)


def test_the_two_forms_of_gelu_differ(device):
    x = np.linspace(-4, 4, 99, dtype="float32")
    expected = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    assert_close(evaluate(device, lambda x: ops.gelu(x, "tanh"), x), expected)
    assert np.abs(evaluate(device, ops.gelu, x) - expected).max() > 1e-4


def test_odd_functions_keep_the_sign_of_zero(device):
    x = np.array([0.0, -0.0], "float32")
    for result in evaluate(device, lambda x: [ops.tanh(x), ops.sin(x), ops.erf(x)], x):
        assert np.signbit(result).tolist() == [False, True]


def expect_like_numpy(device, name, *arrays):
    try:
        expected = getattr(np, name)(*arrays)
    except TypeError:
        with pytest.raises(ar.Error, match=name):
            evaluate(device, getattr(ops, name), *arrays)
    else:
        assert_same(evaluate(device, getattr(ops, name), *arrays), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", EXACT_UNARY.split())
def test_exact_unary(device, rng, name, dtype):
    expect_like_numpy(device, name, edge_values(rng, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", EXACT_BINARY.split())
def test_exact_binary(device, rng, name, dtype):
    x = edge_values(rng, dtype)
    if dtype == BF16 and name in ("floor_divide", "remainder"):
        # ml_dtypes has rules of its own for infinities, so float32 is the reference.
        expected = getattr(np, name)(x.astype("float32")[:, None], x.astype("float32"))
        assert_same(evaluate(device, getattr(ops, name), x[:, None], x), expected.astype(BF16))
    else:
        expect_like_numpy(device, name, x[:, None], x)


@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_a_float_quotient_is_not_rounded_before_it_is_floored(device, name):
    x, y = np.float32([1, 1e9, 1e10, -1e9, 3e38]), np.float32([0.1, 7, 3, 7, 0.1])
    expect_like_numpy(device, name, x, y)


def test_power(device, rng):
    bases, exponents = np.arange(-5, 6, dtype="int32")[:, None], np.arange(40, dtype="int32")
    assert_same(evaluate(device, ops.power, bases, exponents), bases**exponents)
    x, y = np.abs(random_array(rng, 50, "float32")), random_array(rng, 50, "float32")
    assert_close(evaluate(device, ops.power, x, y), x.astype("float64") ** y)
    with pytest.raises(ar.Error, match=r"PowOperation.*negative power"):
        evaluate(device, ops.power, bases, -exponents)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(device, rng, source):
    x = np.abs(random_array(rng, 700, "float64") * 20).astype(source)
    results = evaluate(device, lambda x: [x.astype(target) for target in DTYPES], x)
    for result, target in zip(results, DTYPES, strict=True):
        assert_same(result, x.astype(target))


def test_float64_rounds_to_float16_once(device):
    x = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, 1 + 3 * 2**-11 - 2**-40, 1e-300, 1e300])
    assert_same(evaluate(device, lambda x: x.astype("float16"), x), x.astype("float16"))


def test_mixed_dtypes_promote_as_in_numpy(device, rng):
    for left, right in itertools.product(DTYPES, repeat=2):
        x, y = random_array(rng, 5, left), random_array(rng, 5, right)
        assert_same(evaluate(device, ops.add, x, y), x + y)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "uint8", "bool"])
def test_python_numbers_adapt_and_arrays_do_not(device, rng, dtype):
    def function(x):
        return [x + 2, 2.5 * x, 1 / (x + 21), x > 0, np.float32(2) * x, np.ones(3, "int16") - x]

    x = random_array(rng, 3, dtype)
    for actual, expected in zip(evaluate(device, function, x), function(x), strict=True):
        assert_same(actual, expected)


def test_bfloat16_stays_bfloat16_beside_python_numbers(device):
    x = np.array([1, 2], BF16)
    for result in evaluate(device, lambda x: [x * 0.5, ops.where(x > 0, x / 2, 0.0)], x):
        assert_same(result, np.array([0.5, 1], BF16))


@given(mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=4, max_dims=5))
def test_broadcasting(device, shapes):
    rng = np.random.default_rng(0)
    c, x, y = map(random_array, [rng] * 3, shapes.input_shapes, ["bool", "float16", "float16"])
    chosen, difference = evaluate(device, lambda c, x, y: [ops.where(c, x, y), x - y], c, x, y)
    assert_same(chosen, np.where(c, x, y))
    assert_same(difference, x - y)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("other", [(), (1031,), (301, 1), (301, 1031)])
def test_tensors_large_enough_for_several_cores(device, rng, dtype, other):
    x, y = random_array(rng, (301, 1031), dtype), random_array(rng, other, dtype)
    results = evaluate(device, lambda x, y: [y - x, ops.relu(x), ops.clip(x, y, 1)], x, y)
    for actual, expected in zip(results, [y - x, np.maximum(x, 0), np.clip(x, y, 1)], strict=True):
        assert_same(actual, expected)


def test_boolean_operators(device):
    x, y = np.array([True, True, False, False]), np.array([True, False, True, False])
    assert_same(evaluate(device, lambda x, y: (x & ~y) | (~x & y), x, y), x ^ y)
    for dtype in "int8", "uint16", "int64":
        a, b = np.arange(-20, 20).astype(dtype), np.arange(40, dtype=dtype) * 3
        assert_same(evaluate(device, lambda x, y: (x & ~y) ^ (y | 5), a, b), (a & ~b) ^ (b | 5))
