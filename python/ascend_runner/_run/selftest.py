"""Each operator on a device, beside the CPU."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .._arrays import Array, as_dtype, is_float
from .._graph.graph import Graph
from .._native import Error, UnsupportedError, empty, tensor
from .runner import Runner
from .samples import ANY_NUMBER, FLOATS, NEED_NAN, SHAPE, Case

# A few roundings of each type, relative to the larger of 1 and the result.
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2, "int32": 0.0}
DTYPES = tuple(TOLERANCES)
_LACKS = "this chip lacks"


@dataclass(frozen=True)
class Check:
    name: str
    dtype: str
    verdict: Literal["ok", "differs", "absent", "refused", "failed"]
    """`absent` is what the chip is known to lack, and `refused` what else we cannot run on it."""
    detail: str = ""


def _difference(actual: Array, expected: Array, tolerance: float, saturates: bool) -> str:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        close = np.abs(actual - expected) <= tolerance * np.maximum(1, np.abs(expected))
    wrong = ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    wrong &= np.isfinite(expected) | (not saturates)
    if not wrong.any():
        return ""
    first = tuple(int(index) for index in np.argwhere(wrong)[0])
    return (
        f"{wrong.sum()} of {wrong.size} differ; {first} is {actual[first]}, not {expected[first]}"
    )


def _check(device: str, name: str, case: Case, dtype: str, saturates: bool) -> Check:
    if saturates and name in NEED_NAN and dtype != "int32":
        return Check(name, dtype, "absent", f"{_LACKS} NaN and infinity")
    g, rng = Graph("Check"), np.random.default_rng(0)
    results = case(g.input("x", SHAPE, dtype), g.input("y", SHAPE, dtype))
    for index, result in enumerate(results if isinstance(results, list) else [results]):
        g.output(str(index), result)
    try:
        reference, plan = Runner(g, optimize=False), Runner(g, device).setup()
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
                if detail := _difference(actual.numpy(), expected, TOLERANCES[dtype], saturates):
                    return Check(name, dtype, "differs", f"in run {run}, {detail}")
    except Error as error:
        if _LACKS in str(error):
            return Check(name, dtype, "absent", _LACKS + str(error).partition(_LACKS)[2])
        return Check(
            name, dtype, "refused" if isinstance(error, UnsupportedError) else "failed", str(error)
        )
    return Check(name, dtype, "ok")


def run_checks(device: str, saturates: bool = False) -> list[Check]:
    _opened = empty(0, "float32", device)  # Keeps the device open between the checks.
    return [
        _check(device, name, case, dtype, saturates)
        for name, case in sorted({**ANY_NUMBER, **FLOATS}.items())
        for dtype in DTYPES
        if dtype != "int32" or name in ANY_NUMBER
    ]
