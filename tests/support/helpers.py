import csv
import re
import subprocess
import sys
import textwrap

import ascend_runner as ar
import ml_dtypes
import numpy as np
import pytest

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float32"), np.dtype("float16"), BF16, np.dtype("float64")]
INTEGERS = [np.dtype(f"{kind}int{bits}") for kind in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, np.dtype("bool")]

# All that the npu device may refuse.
ACLNN_LACKS = re.compile(
    r"aclnn(Matmul|Addmm|Tanh|Silu|GeluV2|LayerNorm|RmsNorm) does not take float64"
    r"|aclnn((Ge|Gt|Le|Lt|RemainderTensor)Tensor|FloorDivide) does not take uint64"
    r"|aclnn(M(ax|in)imum|Am(ax|in)|ArgM(ax|in)|Topk) does not take uint64"
    r"|aclnnMatmul does not take u?int"
)


def random_array(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    return np.asarray(rng.integers(-20 if dtype.kind == "i" else 0, 20, shape)).astype(dtype)


def graph_of(function, *arrays):
    g = ar.Graph("Test")
    results = function(*(g.input(f"x{i}", a.shape, a.dtype) for i, a in enumerate(arrays)))
    for index, result in enumerate(results if isinstance(results, list | tuple) else [results]):
        g.output(f"y{index}", result)
    return g


def evaluate(device, function, *arrays):
    """Run `function` of graph values on `arrays`. Several results come back as a list."""
    runner = ar.Runner(graph_of(function, *arrays), device)
    try:
        results = list(runner({f"x{i}": a for i, a in enumerate(arrays)}).values())
    except ar.UnsupportedError as error:
        if ACLNN_LACKS.search(str(error)):
            pytest.skip("aclnn lacks this dtype, and it is refused by name")
        raise
    return results[0] if len(results) == 1 else results


def assert_same(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wide = np.float64 if actual.dtype in FLOATS else actual.dtype
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


def assert_close(actual, expected, scale=1.0):
    """Within the rounding of `actual`'s dtype, for terms of about `scale`."""
    expected = np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    stored = float(ml_dtypes.finfo(actual.dtype).eps)
    computed = 1e-14 if actual.dtype == np.float64 else 2e-6
    np.testing.assert_allclose(
        actual.astype(np.float64), expected, rtol=stored + computed, atol=computed * scale
    )


def softmax(x, axis=-1):
    terms = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return terms / terms.sum(axis, keepdims=True)


def slow_graph():
    """`y = x @ identity`, so many times over that the caller acts before it ends."""
    g = ar.Graph("Slow")
    y = g.input("x", (256, 256), "float32")
    identity = g.constant("identity", np.eye(256, dtype="float32"))
    for _ in range(60):
        y = y @ identity
    g.output("y", y)
    return g


def steps_of(root):
    """A dump's step folders, in order."""
    return sorted(root.glob("atb_dump_data/data/*/*/"), key=lambda step: int(step.name))


def index_of(step):
    with (step / "statistic.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compile_c(source, path):
    flags = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-I", ar.include_dir()]
    subprocess.run(["cc", *flags, "-o", path, "-xc", "-"], input=source, text=True, check=True)
    return path


def blocked(x, format):
    """`x` in one of the blocked formats, by padding, splitting and permuting its axes."""
    c0 = 32 if x.dtype.itemsize == 1 else 16

    def split(x, axis, block):
        padding = [(0, -length % block if at == axis else 0) for at, length in enumerate(x.shape)]
        x = np.pad(x, padding)
        return x.reshape(*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :])

    if format == "FRACTAL_NZ":
        x = split(split(x, x.ndim - 1, c0), x.ndim - 2, 16)
        return np.moveaxis(x, -2, -4).copy()
    if format == "NC1HWC0":
        return split(x, 1, c0).transpose(0, 1, 3, 4, 2).copy()
    if format == "NDC1HWC0":
        return split(x, 1, c0).transpose(0, 3, 1, 4, 5, 2).copy()
    x = split(split(x, 1, c0), 0, 16).transpose(2, 4, 5, 0, 1, 3)
    return x.reshape(-1, *x.shape[3:]).copy()


def cli(*arguments):
    command = [sys.executable, "-m", "ascend_runner", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)
