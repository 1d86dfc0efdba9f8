"""Each operator on a device, beside the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from . import ops
from ._arrays import Array, as_dtype, is_float
from ._native import Error, UnsupportedError, empty, tensor
from .graph import Graph
from .runner import Runner
from .value import Value

# A few roundings of each type, relative to the larger of 1 and the result.
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2, "int32": 0.0}
DTYPES = tuple(TOLERANCES)
SHAPE = (12, 32)

Case = Callable[[Value, Value], Any]


@dataclass(frozen=True)
class Check:
    name: str
    dtype: str
    verdict: Literal["ok", "differs", "refused", "failed"]
    detail: str = ""


def _unary(names: str) -> dict[str, Case]:
    return {name: (lambda f: lambda x, _: f(x))(getattr(ops, name)) for name in names.split()}


def _binary(names: str) -> dict[str, Case]:
    return {name: getattr(ops, name) for name in names.split()}


def _reductions(names: str) -> dict[str, Case]:
    def case(function: Callable[..., Value]) -> Case:
        return lambda x, _: [function(x, 0), function(x[:, :4], -1, keepdims=True)]

    return {name: case(getattr(ops, name)) for name in names.split()}


def _state(x: Value, name: str, *shape: int) -> Value:
    return x.graph.variable(name, np.zeros(shape, x.dtype))


def _attention(x: Value, y: Value) -> list[Value]:
    keys, values = (_state(x, name, 3, 4, 2, 16) for name in ("keys", "values"))
    slots = np.array([3, 0, -1, 1, 2, 4, 5, 6, 7, 8, 9, 10], np.int32)
    ops.reshape_and_cache(x.reshape(12, 2, 16), y.reshape(12, 2, 16), keys, values, slots)
    table, lengths = np.array([[2, 0, 1]] * 6, np.int32), np.arange(0, 12, 2, dtype=np.int32)
    return [keys, ops.paged_attention(y.reshape(6, 4, 16), keys, values, table, lengths)]


def _with_nan(x: Value, _: Value) -> list[Value]:
    """The vendor's pages do not say what these do with NaN, or with ties."""
    holed, tied = ops.where(x > 2, np.nan, x), ops.floor(x)
    largest = [holed.max(1), holed.argmax(1), ops.maximum(holed, 0), ops.relu(holed)]
    return [*largest, holed.min(1), ops.minimum(holed, 0), ops.softmax(holed), tied.argmin(1)]


def _on_streams(x: Value, y: Value) -> Value:
    with x.graph.stream(1):
        product = x * y
    with x.graph.stream(2):
        difference = product - x
    return difference + product


_ANY_NUMBER: dict[str, Case] = {
    **_unary("negative absolute sign relu square copy transpose logical_not"),
    **_binary("add subtract multiply floor_divide remainder maximum minimum"),
    **_binary("equal not_equal less less_equal greater greater_equal"),
    **_binary("logical_and logical_or logical_xor"),
    **_reductions("sum max min any all argmax argmin"),
    "prod": lambda x, _: ops.prod(x[:3], 0),
    "power": lambda x, y: abs(x) ** ops.minimum(abs(y), 2),
    "where": lambda x, y: ops.where(x > y, x, y[0]),
    "astype": lambda x, _: [x.astype(dtype) for dtype in ("float32", "int64", "bool")],
    "broadcast_to": lambda x, _: ops.broadcast_to(x[:, :1], (2, *SHAPE)),
    "concatenate": lambda x, y: [ops.concatenate([x, y], axis) for axis in (0, 1)],
    "getitem": lambda x, _: [x[1:, 3], x[::-2, 1::3]],
    "take": lambda x, _: [ops.take(x, [[3, -1], [0, 3]], axis) for axis in (0, 1)],
    "shape, arange": lambda x, _: [ops.shape(x), ops.arange(ops.shape(x)[0])],
    "cumsum": lambda x, _: [ops.cumsum(ops.floor(x), axis) for axis in (0, 1)],
    "top_k": lambda x, _: [*ops.top_k(x, 3), *ops.top_k(x, 12, 0, largest=False)],
    "take_along_axis": lambda x, _: ops.take_along_axis(x, [[3, -1], [0, 3]], 1),
    "scatter": lambda x, y: [
        ops.scatter(x, [[3, -1]], y[:1, :2], 0, reduction) for reduction in (None, "add", "mul")
    ],
    "assign": lambda x, _: ops.assign(_state(x, "state", *SHAPE), x),
    "index_copy": lambda x, _: ops.index_copy(_state(x, "state", 5, 32), [4, -5], x[:2]),
    "(three streams)": _on_streams,
}
_FLOATS: dict[str, Case] = {
    **_unary("floor ceil rint sqrt rsqrt exp log sin cos tanh erf sigmoid silu"),
    **_binary("divide"),
    **_reductions("mean"),
    "gelu": lambda x, _: [ops.gelu(x), ops.gelu(x, "tanh")],
    "matmul": lambda x, y: [x @ y.T, x.reshape(3, 4, 32) @ y.reshape(3, 32, 4)],
    "linear": lambda x, y: ops.linear(x, y, y[:, 0]),
    "softmax": lambda x, _: [ops.softmax(x, axis) for axis in (0, 1)],
    "rms_norm": lambda x, y: ops.rms_norm(x, y[0]),
    "layer_norm": lambda x, y: ops.layer_norm(x, y[0], y[1]),
    "rope": lambda x, y: [
        *ops.rope(x, y, y[:, :16], y[:, 16:]),
        *ops.rope(x, y, y[:, :16], y[:, 16:], interleaved=True),
    ],
    "reshape_and_cache, paged_attention": _attention,
    "(NaN and ties)": _with_nan,
    "(exact remainders)": lambda x, _: [ops.rint(x) // 0.1, abs(x) % np.inf],
}


def _difference(actual: Array, expected: Array, tolerance: float) -> str:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        close = np.abs(actual - expected) <= tolerance * np.maximum(1, np.abs(expected))
    wrong = ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    if not wrong.any():
        return ""
    first = tuple(int(index) for index in np.argwhere(wrong)[0])
    return (
        f"{wrong.sum()} of {wrong.size} differ; {first} is {actual[first]}, not {expected[first]}"
    )


def _check(device: str, name: str, case: Case, dtype: str) -> Check:
    g, rng = Graph("Check"), np.random.default_rng(0)
    results = case(g.input("x", SHAPE, dtype), g.input("y", SHAPE, dtype))
    for index, result in enumerate(results if isinstance(results, list) else [results]):
        g.output(str(index), result)
    try:
        reference, plan = Runner(g), Runner(g, device).setup()
        # The second run moves the executors to new addresses, the third is captured, and the
        # fourth is replayed.
        zeros = np.zeros(SHAPE, as_dtype(dtype))
        tensors = [{port: tensor(zeros, device) for port in "xy"} for _ in range(2)]
        bindings = [plan.bind(inputs) for inputs in tensors]
        for run, turn in enumerate((0, 1, 1, 1)):
            spread = 1.5 if is_float(zeros.dtype) else 6
            arrays = {port: rng.normal(0, spread, SHAPE).astype(zeros.dtype) for port in "xy"}
            for port, array in arrays.items():
                tensors[turn][port].copy_from(array)
            outputs = zip(
                bindings[turn].execute().values(), reference(arrays).values(), strict=True
            )
            for actual, expected in outputs:
                if detail := _difference(actual.numpy(), expected, TOLERANCES[dtype]):
                    return Check(name, dtype, "differs", f"in run {run}, {detail}")
    except Error as error:
        return Check(
            name, dtype, "refused" if isinstance(error, UnsupportedError) else "failed", str(error)
        )
    return Check(name, dtype, "ok")


def run_checks(device: str) -> list[Check]:
    _opened = empty(0, "float32", device)  # Keeps the device open between the checks.
    return [
        _check(device, name, case, dtype)
        for name, case in sorted({**_ANY_NUMBER, **_FLOATS}.items())
        for dtype in DTYPES
        if dtype != "int32" or name in _ANY_NUMBER
    ]
