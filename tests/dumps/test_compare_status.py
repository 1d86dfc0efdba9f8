"""Status 0 from `compare` says that everything was compared, and matches."""

import shutil

import ascend_runner as ar
import numpy as np
import pytest
from foreign import binfile, tree, write
from helpers import BF16, cli, steps_of
from own_dump import X, dumped

SHARED = {
    "one huge value": (np.s_[5, 7], 3e4),
    "a column of outliers": (np.s_[:, 3], 2e4),
    "a mask of -1000": (np.triu_indices(64, 1), -1000),
    "a mask of the largest float16": (np.triu_indices(64, 1), 65504),
    "stale padding": (np.s_[4:], np.random.default_rng(1).normal(0, 200, (60, 64))),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", BF16], ids=str)
@pytest.mark.parametrize("name", SHARED)
def test_large_values_that_both_sides_share_hide_no_difference(rng, name, dtype):
    where, values = SHARED[name]
    exact = rng.normal(size=(64, 64))
    noisy = exact + rng.normal(0, 0.1, exact.shape)
    exact[where] = noisy[where] = values
    golden = exact.astype("float32")
    assert ar.compare(golden.astype(dtype), noisy.astype(dtype)).status == 1
    assert ar.compare(golden, golden.astype(dtype)).status == 0


def test_a_small_result_of_cancellation_keeps_its_tolerance(rng):
    x, w = rng.normal(size=(2, 200, 300)).astype("float16")
    in_float32 = x.astype("float32") @ w.T.astype("float32")
    result = ar.compare(x.astype("float64") @ w.T.astype("float64"), in_float32)
    assert result.status == 0
    assert result.tensors[0].atol == pytest.approx(5e-5 * abs(in_float32).mean(), rel=0.2)


def test_equal_bytes_under_other_labels(tmp_path, rng):
    x = rng.normal(size=(1, 3, 4, 5)).astype("float32")

    def compared(golden, target):
        pair = (binfile(golden, "NCHW"), binfile(target, "NHWC"))
        return ar.compare(*(write(tmp_path / f"{n}.bin", x) for n, x in enumerate(pair)))

    assert compared(x, x).status == 1
    assert compared(x, x.transpose(0, 2, 3, 1).copy()).status == 0
    assert compared(x[:, :, :3, :3].copy(), x[:, :, :3, :3].copy()).status == 1
    assert "NHWC" in compared(X, X).summary()


@pytest.mark.parametrize("lost", ["1_*/after/*.bin", "1_*/before/*.bin", "1_*", "1_*/*.json"])
def test_a_dump_that_lacks_a_listed_file_is_not_whole(tmp_path, lost):
    golden, target = dumped(tmp_path / "g"), dumped(tmp_path / "t")
    (path,) = steps_of(target)[0].glob(f"*_Test/{lost}")
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    for pair in (golden, target), (target, golden):
        result = ar.compare(*pair)
        assert (result.status, "1_ActivationOperation" in result.problems[0]) == (2, True)
    assert ar.replay(target, allow_unchecked=True).status == 2
    if "json" not in lost:
        assert (ar.compare(target, target).status, cli("ls", target).returncode) == (2, 2)


def test_the_summary_says_when_only_statistics_were_compared(tmp_path):
    whole, figures = dumped(tmp_path / "g"), dumped(tmp_path / "t", content="statistics")
    assert "statistics" not in ar.compare(whole, whole).summary()
    result = ar.compare(whole, figures)
    assert result.summary().startswith("The statistics match.")
    assert f"For {result.counts['match']} tensors only statistics" in result.summary()


@pytest.mark.parametrize(
    ("ranks", "offset", "counts"),
    [([0, 2, 3], 0, (6, 2)), ([1, 2, 3], 0, (6, 2)), ([3], 0, (2, 6)), ([0, 1, 2, 3], 4, (8, 0))],
)
def test_an_absent_rank_shifts_no_other(tmp_path, ranks, offset, counts):
    for side, own, first in ("g", range(4), 0), ("t", ranks, offset):
        for rank in own:
            process = f"{first + rank}_{ord(side) * 10 - rank}"
            tree(tmp_path / side, {"0_Neg": ([X + rank], [-X - rank])}, process)
    found = ar.compare(tmp_path / "g", tmp_path / "t").counts
    assert (found["match"], found["unpaired"], found["differs"]) == (*counts, 0)


def test_the_arrays_of_an_npz_file_keep_their_order_and_names(tmp_path):
    names = ["embed", "layer 9/输出", "layer 10.out", "after"]
    np.savez(tmp_path / "g.npz", **dict.fromkeys(names, X))
    np.savez(tmp_path / "t.npz", **{name: X + (name != "embed") for name in names})
    result = ar.compare(tmp_path / "g.npz", tmp_path / "t.npz")
    assert ([row.op for row in result.tensors], result.first_divergence) == (names, names[1])
