"""ONNX's own node tests. Each gives ONNX's answer, or is refused before anything runs."""

import warnings

import ascend_runner as ar
import numpy as np
import onnx
import pytest
from helpers import BF16, FLOATS
from onnx.backend.test.loader import load_model_tests

AT_LEAST = {"cpu": 900, "npu:0": 750}


@pytest.fixture(scope="module")
def imported():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    graphs = []
    for case in cases:
        try:
            graphs.append((case, ar.from_onnx(case.model)))
        except ar.UnsupportedError:
            continue
    return graphs


def as_array(given):
    is_proto = isinstance(given, onnx.TensorProto)
    return onnx.numpy_helper.to_array(given) if is_proto else np.asarray(given)


def check(case, graph, device):
    runner = ar.Runner(graph, device)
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
                actual.astype("float64"), expected.astype("float64"), rtol, case.atol
            )


def test_each_case_passes_or_is_refused(imported, device):
    passed, wrong = 0, {}
    for case, graph in imported:
        try:
            check(case, graph, device)
            passed += 1
        except ar.UnsupportedError:
            continue
        except (AssertionError, ar.Error) as error:
            wrong[case.name] = str(error)
    print(f"{passed} pass on {device}")
    assert wrong == {}
    assert passed >= AT_LEAST[device]
