"""Files from the vendor's own writers, and the figures that msprobe gave for them."""

import hashlib
import json
import re

import ascend_runner as ar
import numpy as np
import pytest
from foreign import CODES, FORMATS
from helpers import cli

ACTIVATION = "0/1_DecoderLayer/1_Mlp/1_ActivationOperation"
METRICS = {
    "Cosine": "cosine",
    "Euc Distance": "euclidean_distance",
    "Max Absolute Err": "max_absolute_error",
    "Max Relative Err": "max_relative_error",
    "One Thousandth Err Ratio": "within_thousandth",
    "Five Thousandth Err Ratio": "within_five_thousandths",
    **{f"{figure} Diff": f"{figure.lower()}_diff" for figure in ("Max", "Min", "Mean", "Norm")},
}


@pytest.fixture(scope="module")
def samples(shared):
    return shared / "samples/dumps"


@pytest.fixture(scope="module")
def expected(samples):
    return json.loads((samples / "expected.json").read_text())


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


def check(tensor, facts):
    if "payload_hex" in facts:
        assert tensor.is_opaque
        assert tensor.array.tobytes().hex() == facts["payload_hex"]
        return
    assert list(tensor.shape) == facts["dims"]
    assert CODES[tensor.dtype] == facts.get("acl_dtype", facts.get("dtype"))
    assert FORMATS[tensor.format] == facts["format"]
    if "true_payload_sha256" in facts:
        assert digest(tensor.array) == facts["true_payload_sha256"]
    elif not facts["has_data"]:
        assert tensor.has_data == (0 in tensor.shape)
    else:
        array = tensor.array
        assert array.shape == tensor.shape
        if array.nbytes == facts["payload_bytes"]:
            assert digest(array) == facts["payload_sha256"]
        values = facts.get("values", facts.get("first_values"))[: array.size]
        if array.dtype.kind == "c":
            values = [complex(*value) for value in values]
        elif array.dtype.kind not in "iub":
            array, values = array.astype(float), [float(value) for value in values]
        np.testing.assert_equal(array.ravel()[: len(values)].tolist(), values)
    if logical := facts.get("logical"):
        assert digest(tensor.logical(logical["dims"])) == logical["sha256"]


def test_every_binfile(samples, expected):
    for name, facts in expected["binfiles"].items():
        tensor = ar.load(samples / name)
        check(tensor, facts)
        assert list(tensor.shape) == facts["dims"]
        assert tensor.attributes.items() >= facts.get("extra_attrs", {}).items()
        others = {key: value for key, value in facts.get("objects", {}).items() if key != "data"}
        assert {key: value.tobytes().hex() for key, value in tensor.objects.items()} == others
        assert tensor.records == 1 + ("second_record" in facts)
        if "second_record" in facts:
            check(ar.load(samples / name, record=1), facts["second_record"])
        if re.search(r"max=-?\d", facts["header"]):
            assert tensor.statistics.max == pytest.approx(max(facts["source_values"]), 1e-5)


def test_every_tree(samples, expected):
    for name, tree in expected["trees"].items():
        dump = ar.open_dump(samples / name)
        assert dump.problems == []
        files = {path.partition("/")[2]: facts for path, facts in tree["files"].items()}
        if not files:
            assert len(dump.tensors) == len(expected["trees"]["trees/golden"]["files"])
            assert not any(tensor.stored.has_data for tensor in dump.tensors)
            continue
        assert {tensor.path for tensor in dump.tensors} == set(files)
        for path, facts in files.items():
            check(dump[path], facts)


def test_every_ge_file(samples, expected):
    for name, facts in expected["ge"].items():
        op = ar.load_op(samples / name)
        assert (op.name, op.time) == (facts["op_name"], facts["dump_time"])
        assert (op.attributes, op.message) == (facts.get("attr", {}), facts.get("dfx_message", ""))
        for tensors, key in (op.inputs, "input"), (op.outputs, "output"):
            for tensor, tensor_facts in zip(tensors, facts[key], strict=True):
                check(tensor, tensor_facts)
                if logical := tensor_facts.get("logical"):
                    assert digest(tensor.logical()) == logical["sha256"]
        for pieces, key in (op.buffers, "buffer"), (op.workspaces, "space"):
            wanted = [piece["payload_hex"] for piece in facts.get(key, [])]
            assert [piece.tobytes().hex() for piece in pieces] == wanted
    assert len(ar.open_dump(samples / "ge")) == len(expected["ge"])


@pytest.mark.parametrize("run", ["tensor_exec0", "filtered", "statistics", "edge"])
def test_our_metrics_are_msprobes(samples, expected, run):
    workbook = expected["compare"][run]
    ours = {}
    for row in ar.compare(samples / workbook["golden"], samples / workbook["target"]).tensors:
        side, index = re.search(r"(in|out)tensor(\d+)", row.name).groups()
        ours[f"{row.op.partition('/')[2]}/{side}put.{index}"] = row
    checked = 0
    for cells in workbook["rows"]:
        theirs = dict(zip(workbook["columns"], cells, strict=True))
        name = re.sub(r"(put\.\d+)_\w+$", r"\1", theirs["Target Data Name"])
        for column, field in METRICS.items():
            # It finds no difference between 2**60 and 2**60 + 1, or between NCHW and NHWC.
            is_blind = "BigInt64" in name or "FormatDiffers" in name
            if theirs.get(column, "N/A") not in ("N/A", "unsupported") and not is_blind:
                wanted = pytest.approx(float(theirs[column]), rel=1e-6, abs=1e-6)
                assert getattr(ours[name], field) == wanted, (name, column)
                checked += 1
    assert checked > 90


@pytest.mark.parametrize(
    ("golden", "target"),
    [
        ("golden", "target"),
        ("golden", "target_filtered"),
        ("golden_msit", "target"),
        ("golden_stats", "target_stats"),
        ("golden", "target_stats"),
    ],
)
def test_the_planted_fault_is_named(samples, golden, target):
    result = cli("compare", samples / "trees" / golden, samples / "trees" / target)
    assert result.returncode == 1
    assert result.stdout.splitlines()[0] == f"Cause: operator {ACTIVATION}"


@pytest.mark.parametrize("other", ["golden", "golden_msit", "golden_stats"])
def test_the_same_run_matches_however_it_was_saved(samples, other):
    assert ar.compare(samples / "trees/golden", samples / "trees" / other).status == 0


def test_the_edge_cases(samples):
    rows = ar.compare(samples / "trees/edge_golden", samples / "trees/edge_target").tensors
    verdicts = {row.op.partition("_")[2]: row.verdict for row in rows}
    matching = ["Same", "BothZero", "ZeroElementHalf", "DtypeDiffers"]
    assert {name: verdict for name, verdict in verdicts.items() if verdict != "differs"} == {
        **dict.fromkeys(matching, "match"),
        **dict.fromkeys(["OnlyGolden", "OnlyTarget"], "unpaired"),
    }
    assert len(verdicts) == 26
