import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import FLOATS, assert_close, assert_same, evaluate, random_array, softmax

MATMUL_SHAPES = [
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((2, 1, 3, 4), (5, 4, 2)),
    ((3, 4), (2, 4, 5)),
    ((2, 3, 4), (1, 1, 4, 5)),
    ((3, 0), (0, 4)),
    ((0, 3), (3, 4)),
    ((1, 300), (300, 1100)),
    ((37, 129), (129, 600)),
    ((3, 40, 50), (3, 50, 60)),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shapes", MATMUL_SHAPES, ids=str)
def test_matmul(device, rng, dtype, shapes):
    x, y = (random_array(rng, shape, dtype) for shape in shapes)
    actual = evaluate(device, ops.matmul, x, y)
    assert actual.dtype == dtype
    assert_close(actual, x.astype("float64") @ y.astype("float64"), scale=30)


@pytest.mark.parametrize("columns", [1, 3])
def test_long_products_do_not_drift(rng, columns):
    x, y = rng.random(3_000_001, "float32"), rng.random((3_000_001, columns), "float32")
    np.testing.assert_allclose(
        evaluate("cpu", ops.matmul, x, y), x.astype("float64") @ y, rtol=1e-6
    )


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64", "bool"])
def test_integer_matmul_wraps_as_in_numpy(device, rng, dtype):
    x, y = random_array(rng, (6, 9), dtype), random_array(rng, (9, 4), dtype)
    assert_same(evaluate(device, ops.matmul, x, y), x @ y)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [(), (1,), (2,), (2, 19)])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (3, 0), (7, 15), (5, 33), (1030, 129)])
def test_linear(device, rng, dtype, rows, outputs, inputs):
    arrays = [random_array(rng, s, dtype) for s in ((*rows, inputs), (outputs, inputs), outputs)]
    x, weight, bias = (array.astype("float64") for array in arrays)
    assert_close(evaluate(device, ops.linear, *arrays), x @ weight.T + bias, scale=30)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(device, rng, dtype, interleaved):
    arrays = [random_array(rng, (5, width), dtype) for width in (24, 8, 8, 8)]
    results = evaluate(device, lambda *xs: ops.rope(*xs, interleaved=interleaved), *arrays)
    *inputs, cos, sin = (array.astype("float64").reshape(5, -1, 8) for array in arrays)
    for actual, x in zip(results, inputs, strict=True):
        if interleaved:
            turned = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        else:
            turned = np.concatenate([-x[..., 4:], x[..., :4]], -1)
        assert_close(actual, (x * cos + turned * sin).reshape(5, -1))


def paged_inputs(rng, dtype, lengths, block_size):
    blocks = -(-max(lengths) // block_size)
    query = random_array(rng, (len(lengths), 6, 20), dtype)
    keys, values = (random_array(rng, (blocks, block_size, 2, size), dtype) for size in (20, 36))
    table = np.array([rng.permutation(blocks) for _ in lengths], "int32")
    return [query, keys, values, table, np.array(lengths, "int32")]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("block_size", [1, 16, 200])
def test_paged_attention(device, rng, dtype, block_size):
    arrays = paged_inputs(rng, dtype, [0, 1, 15, 16, 17, 127, 129, 300], block_size)
    actual = evaluate(device, ops.paged_attention, *arrays)
    query, keys, values = (array.astype("float64") for array in arrays[:3])
    for token, (blocks, length) in enumerate(zip(*arrays[3:], strict=True)):
        k, v = (np.concatenate(c[blocks])[:length].repeat(3, axis=1) for c in (keys, values))
        weights = softmax(np.einsum("hd,phd->hp", query[token], k) / np.sqrt(20))
        assert_close(actual[token], np.einsum("hp,phd->hd", weights, v))


def test_attention_ignores_what_lies_past_the_context(device, rng):
    arrays = paged_inputs(rng, "float32", [20], 16)
    arrays[3:] = np.array([[0, 1]], "int32"), np.array([5], "int32")
    expected = evaluate(device, ops.paged_attention, *arrays)
    for cache in arrays[1:3]:
        cache[0, 5:] = cache[1] = np.nan
    arrays[3][0, 1] = -1
    assert_same(evaluate(device, ops.paged_attention, *arrays), expected)


@pytest.mark.parametrize(
    ("operand", "value", "message"),
    [(3, 2, "block 2 of token 0"), (3, -1, "block -1"), (4, 33, "length 33"), (4, -1, "length -1")],
)
def test_attention_checks_its_table_and_lengths(device, rng, operand, value, message):
    arrays = paged_inputs(rng, "float32", [20], 16)
    arrays[operand].flat[0] = value
    with pytest.raises(ar.Error, match=f"PagedAttentionOperation.*{message}"):
        evaluate(device, ops.paged_attention, *arrays)


def test_reshape_and_cache(device, rng):
    g = ar.Graph("Cache")
    new, slots = g.input("new", ("n", 2, 3), "float32"), g.input("slots", "n", "int32")
    keys, values = (g.variable(name, np.zeros((2, 4, 2, 3), "float32")) for name in "kv")
    ops.reshape_and_cache(new, -new, keys, values, slots)
    runner, x = ar.Runner(g, device), random_array(rng, (3, 2, 3), "float32")
    runner(new=x, slots=[5, -1, 0])
    expected = np.zeros((2, 4, 2, 3), "float32")
    expected[1, 1], expected[0, 0] = x[0], x[2]
    assert_same(runner.variables["k"].numpy(), expected)
    assert_same(runner.variables["v"].numpy(), -expected)
    with pytest.raises(ar.Error, match="slot 8 of token 1 is outside a cache of 8 slots"):
        runner(new=x, slots=[1, 8, 2])
