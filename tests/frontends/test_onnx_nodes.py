"""ONNX's own node tests. Each gives ONNX's answer, unless `onnx_exceptions.csv` says why not.

`REWRITE_EXCEPTIONS=1 pytest` rewrites the refusals in that file.
"""

import csv
import os
import re
import warnings
from pathlib import Path

import ascend_runner as ar
import numpy as np
import onnx
import pytest
from helpers import BF16, FLOATS
from onnx.backend.test.loader import load_model_tests

LISTED = Path(__file__).with_name("onnx_exceptions.csv")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def as_array(given):
    is_proto = isinstance(given, onnx.TensorProto)
    return onnx.numpy_helper.to_array(given) if is_proto else np.asarray(given)


def check(case, runner, slack=1):
    for inputs, outputs in case.data_sets:
        names = [port.name for port in case.model.graph.input]
        results = runner(dict(zip(names, map(as_array, inputs), strict=True)))
        for actual, expected in zip(results.values(), map(as_array, outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if actual.dtype not in FLOATS:
                np.testing.assert_array_equal(actual, expected)
                continue
            # ONNX's runner allows bfloat16 the same.
            rtol = max(case.rtol, 2**-6) if actual.dtype == BF16 else case.rtol
            np.testing.assert_allclose(
                actual.astype("float64"), expected.astype("float64"), rtol * slack, case.atol
            )


def outcome(case, device):
    """None if it passes. Otherwise `refused` or `differs`, and why."""
    try:
        runner = ar.Runner(ar.from_onnx(case.model), device)
        check(case, runner)
    except ar.UnsupportedError as error:
        listed = re.findall(
            r"^  (.*) \((?:node|input|output|initializer) ", str(error), re.MULTILINE
        )
        return "refused", listed[0] if listed else error.reason or str(error)
    except AssertionError:
        if "bernoulli" in case.name:
            return "random", "its expected values are one draw of unseeded random numbers"
        check(case, runner, slack=2)
        return "differs", ""
    return None


def test_each_case_passes_unless_it_is_listed(cases, device):
    """A row for `all` holds on both devices."""
    with LISTED.open(newline="") as file:
        header, *rows = csv.reader(file)
    scope = "all" if device == "cpu" else "npu"
    listed = {name: (kind, why) for name, on, kind, why in rows if on in ("all", scope)}
    found = {case.name: x for case in cases if (x := outcome(case, device))}
    if os.environ.get("REWRITE_EXCEPTIONS"):
        kept = [row for row in rows if row[1] != scope or row[2] == "differs"]
        known = {row[0] for row in kept if row[1] in ("all", scope)}
        new = [[name, scope, *x] for name, x in found.items() if name not in known and x[1]]
        with LISTED.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([header, *sorted(kept + new)])
    assert {name: x[0] for name, x in found.items()} == {name: x[0] for name, x in listed.items()}
