"""No value changes silently on its way into a graph."""

import ascend_runner as ar
import numpy as np
import pytest
import torch
from ascend_runner import ops
from helpers import BF16, assert_same, graph_of

BYTES = np.uint8([0, 1, 2, 255])
TRUTHS = BYTES != 0
FUNCTIONS = [
    lambda m, x: m.equal(x, True),
    lambda m, x: m.argmax(x),
    lambda m, x: m.sum(x),
    lambda m, x: x.astype("int32"),
    lambda m, x: m.flatnonzero(x),
    lambda m, x: m.logical_not(x),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_any_byte_but_zero_is_true(device, function):
    odd = BYTES.copy().view(bool)
    runner = ar.Runner(graph_of(lambda x: function(ops, x), odd), device)
    filled = ar.empty(4, bool, device)
    filled.copy_from(odd)
    # The first calls make the short way ready.
    for given in TRUTHS, TRUTHS, odd, torch.from_numpy(odd), ar.tensor(odd, device), filled:
        result = runner(x0=given)["y0"]
        assert_same(
            result if isinstance(result, np.ndarray) else result.numpy(), function(np, TRUTHS)
        )
    g = ar.Graph()
    g.output("weight", function(ops, g.constant("w", odd)))
    g.output("variable", function(ops, g.variable("v", odd)))
    for result in ar.Runner(g, device)().values():
        assert_same(result, function(np, TRUTHS))
    assert_same(odd.view("uint8"), BYTES)


def test_such_bytes_are_saved_as_they_are_and_never_shared(tmp_path):
    ar.save(tmp_path / "x.bin", BYTES.view(bool))
    assert_same(ar.load(tmp_path / "x.bin").array.view("uint8"), BYTES)
    with pytest.raises(ar.Error, match="other than 0 and 1"):
        ar.from_dlpack(BYTES.view(bool))
    target = BYTES.copy().view(bool)
    ar.copy(~TRUTHS, into=target)
    assert_same(target, ~TRUTHS)


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        ("float16", 70000),
        ("float16", -65520.0),
        ("float16", 2**70),
        ("float32", 1e39),
        (BF16, 1e39),
    ],
)
def test_a_number_that_is_too_large_is_refused(dtype, number):
    x = np.zeros(2, dtype)
    runner = ar.Runner(graph_of(ops.copy, x))
    for attempt in (
        lambda: runner(x0=[1, number]),
        lambda: ar.tensor(x).copy_from([1, number]),
        lambda: graph_of(lambda x: x / number, x),
    ):
        with pytest.raises(ar.Error, match="out of the range"):
            attempt()
    assert_same(runner(x0=[65000, -np.inf])["y0"], np.array([65000, -np.inf]).astype(dtype))


def test_a_mask_is_never_dropped():
    masked = np.ma.array([1.0, 2.0], mask=[0, 1])
    for given in masked, [masked], ([masked], [[1.0, 2.0]]), [1.0, np.ma.masked]:
        with pytest.raises(ar.Error, match="mask would be lost"):
            ar.tensor(given)
    with pytest.raises(ar.Error, match="mask would be lost"):
        ar.from_dlpack(masked)
    endless = []
    endless += [endless]
    with pytest.raises(ar.Error, match="expected an array"):
        ar.tensor(endless)


def test_torchs_pending_negation_and_conjugation(tmp_path):
    conjugate = torch.tensor([1 + 2j]).conj()
    negated = conjugate.imag
    assert (negated.is_neg(), negated.is_contiguous()) == (True, True)
    assert ar.Runner(graph_of(ops.copy, np.float32([0])))(x0=negated)["y0"].tolist() == [-2]
    ar.save(tmp_path / "x.bin", conjugate)
    assert ar.load(tmp_path / "x.bin").array.tolist() == [1 - 2j]
    with pytest.raises(ar.Error, match="resolve_neg"):
        ar.from_dlpack(negated)
    with pytest.raises(ar.Error, match="resolve_neg"):
        ar.tensor([negated])
