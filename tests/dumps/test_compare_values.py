"""The figures and the verdict of one pair of tensors."""

import ascend_runner as ar
import ml_dtypes
import numpy as np
import pytest
from foreign import CODES, binfile, ge_file, write
from helpers import blocked
from hypothesis import given
from hypothesis import strategies as st

BFLOAT16 = ml_dtypes.bfloat16


@pytest.fixture
def compared(tmp_path):
    def run(golden, target, **options):
        paths = write(tmp_path / "g.bin", golden), write(tmp_path / "t.bin", target)
        (row,) = ar.compare(*paths, **options).tensors
        return row

    return run


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16, "float32", "float64"])
@pytest.mark.parametrize("shape", [(1,), (7,), (33, 65), (3, 700_001)])
def test_the_metrics_are_numpys(compared, rng, dtype, shape):
    golden = (rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)).astype(dtype)
    target = (golden.astype(float) * (1 + 0.004 * rng.standard_normal(shape))).astype(dtype)
    target.flat[worst := target.size * 2 // 3] = 9
    row = compared(golden, target)
    g, t = golden.astype(float).ravel(), target.astype(float).ravel()
    error = np.abs(t - g)
    assert row.cosine == pytest.approx(g @ t / np.linalg.norm(g) / np.linalg.norm(t), 1e-12)
    assert row.euclidean_distance == pytest.approx(np.linalg.norm(error), 1e-12)
    assert row.max_absolute_error == error.max()
    assert row.max_relative_error == pytest.approx((error / np.abs(g)).max(), 2**-8)
    for ratio, bound in (row.within_thousandth, 0.001), (row.within_five_thousandths, 0.005):
        assert ratio == pytest.approx(np.mean(error / np.abs(g) < bound), abs=2e-3)
    assert (row.verdict, row.worst_index) == ("differs", list(np.unravel_index(worst, shape)))
    assert (row.worst_golden, row.worst_target) == (g[worst], 9)


@given(st.integers(0, 2**32), st.integers(1, 300), st.floats(1e-4, 0.1), st.floats(1e-4, 0.1))
def test_the_verdict_with_given_tolerances_is_numpys(seed, size, rtol, atol):
    rng = np.random.default_rng(seed)
    golden = rng.standard_normal(size, "float32")
    target = golden + 0.03 * rng.standard_normal(size, "float32")
    close = np.allclose(target.astype(float), golden.astype(float), rtol, atol)
    assert ar.compare(golden, target, rtol=rtol, atol=atol).status == (not close)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_every_dtype_is_compared(compared, dtype, shape):
    golden = np.ones(shape, dtype)
    target = golden.copy()
    assert compared(golden, target).verdict == "match"
    target.flat[-1] = 0 if dtype == "bool" else 8
    row = compared(golden, target)
    assert (row.verdict, row.worst_index) == ("differs", [1, 2] if shape else [])


def test_one_nan_differs_at_its_index(compared):
    golden = np.ones((1000, 999), "float16")
    target = golden.copy()
    target[876, 5] = np.nan
    row = compared(golden, target)
    assert (row.verdict, row.golden_nans, row.target_nans) == ("differs", 0, 1)
    assert row.worst_index == [876, 5]
    assert compared(target, golden).verdict == "differs"
    assert compared(target, target).verdict == "match"


def test_infinities_of_opposite_sign_differ(compared):
    golden = np.float32([1, np.inf])
    row = compared(golden, np.float32([1, -np.inf]))
    assert (row.verdict, row.worst_index, row.target_infinities) == ("differs", [1], 1)
    assert compared(golden, golden).verdict == "match"


@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", 2**60), ("uint64", 2**64 - 2), ("i4", 9999)]
)
def test_integers_compare_exactly(compared, dtype, value):
    row = compared(np.array([value], dtype), np.array([value + 1], dtype), rtol=0.5)
    assert (row.verdict, row.max_absolute_error) == ("differs", 1)


def test_integers_of_different_types_compare_by_value(compared):
    assert compared(np.int32([-1, 7]), np.int64([-1, 7])).verdict == "match"
    assert compared(np.int64([-1]), np.uint64([2**64 - 1])).verdict == "differs"


def test_ordinary_pairs_get_a_verdict_and_show_the_tolerance(compared, rng):
    x = rng.standard_normal(100).astype(BFLOAT16)
    next_up, nans = (x.view("uint16") + 1).view(BFLOAT16), np.full(3, np.nan, BFLOAT16)
    for golden, target in (x, x), (x * 0, x * 0), (x[:0], x[:0]), (nans, nans), (x, next_up):
        row = compared(golden.astype(BFLOAT16), target.astype(BFLOAT16))
        assert (row.verdict, row.rtol) == ("match", 4 / 128)
        assert 0 < row.atol < 0.1
    assert compared(x, next_up, rtol=0, atol=0).verdict == "differs"


def test_the_coarser_dtype_sets_the_tolerance(compared, rng):
    x = rng.standard_normal(100, "float32")
    assert compared(x, x.astype(BFLOAT16)).verdict == "match"
    assert compared(x.astype(BFLOAT16), x).verdict == "match"
    assert compared(x, x.astype(BFLOAT16).astype("float32")).verdict == "differs"


def test_a_mask_does_not_hide_an_error(compared):
    golden = np.float16([-65504] * 50 + [0.5, 1])
    assert compared(golden, np.float16([-65504] * 50 + [0.6, 1])).verdict == "differs"


def test_the_zeros_of_a_cache_do_not_tighten_the_tolerance(compared):
    golden = np.float16([2, 1, 0.001])
    target = golden + np.float16([0, 0, 0.001])
    assert compared(golden, target).verdict == "match"
    assert compared(np.pad(golden, 999), np.pad(target, 999)).verdict == "match"


def test_shapes_must_be_equal(compared):
    row = compared(np.ones((2, 3), "float32"), np.ones((3, 2), "float32"))
    assert row.verdict == "differs"
    assert "float32[2, 3] and float32[3, 2]" in row.reason


LAYOUTS = [
    ("FRACTAL_NZ", (360, 17)),
    ("FRACTAL_NZ", (2, 700, 1030)),
    ("NC1HWC0", (3, 20, 2, 5)),
    ("NC1HWC0", (2, 35, 130, 110)),
    ("NDC1HWC0", (2, 20, 3, 2, 5)),
    ("FRACTAL_Z", (18, 19, 2, 3)),
]


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16, "int8"])
@pytest.mark.parametrize(("format", "shape"), LAYOUTS)
def test_layouts_are_converted_and_padding_is_ignored(compared, rng, dtype, format, shape):
    x = rng.integers(1, 50, shape).astype(dtype)
    assert ar.to_format(x, format).tobytes() == blocked(x, format).tobytes()

    def stored(x):
        with_rubbish = blocked(x, format)
        with_rubbish[with_rubbish == 0] = 77
        return binfile(with_rubbish, format)

    assert compared(x, stored(x)).verdict == "match"
    assert compared(stored(x), x).verdict == "match"
    wrong, index = x.copy(), [length - 2 for length in shape]
    wrong[tuple(index)] = 100
    row = compared(x, stored(wrong))
    assert (row.verdict, row.worst_index) == ("differs", index)
    assert row.euclidean_distance == 100 - float(x[tuple(index)])


def test_the_two_spellings_of_nz_match(compared, rng):
    x = rng.standard_normal((20, 35)).astype("float16")
    ge = blocked(x, "FRACTAL_NZ")
    atb = binfile(ge.reshape(1, 3, 32, 16), "FRACTAL_NZ")
    assert compared(x, atb).verdict == "match"
    assert compared(binfile(ge, "FRACTAL_NZ"), atb).verdict == "match"


def test_channels_last_matches_channels_first(compared, rng):
    x = rng.standard_normal((2, 3, 4, 5), "float32")
    assert compared(binfile(x, "NCHW"), binfile(x.transpose(0, 2, 3, 1), "NHWC")).verdict == "match"


def test_ge_files_know_their_padding(tmp_path, rng):
    x = rng.uniform(1, 2, (5, 21)).astype("float16")
    clean = blocked(x, "FRACTAL_NZ")
    paths = [
        write(tmp_path / f"Add.a.1.1.{time}", ge_file("a", time, [], [(y, "FRACTAL_NZ", x.shape)]))
        for time, y in enumerate([clean, np.where(clean == 0, np.nan, clean)])
    ]
    assert ar.compare(*paths).status == 0


@pytest.mark.parametrize(
    "options", [{"rtol": -1}, {"atol": np.nan}, {"rtol": "1"}, {"mapping": [1]}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ar.Error, match=f"{next(iter(options))}: given"):
        ar.compare(np.ones(1), np.ones(1), **options)


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16, "float32"])
def test_the_usual_mask_hides_no_error_in_any_dtype(compared, dtype):
    golden, target = (np.array([-10000] * 9 + [x], dtype) for x in (1, 20))
    assert compared(golden, target).verdict == "differs"
    figures = {"max": 1, "min": golden.min(), "mean": -9000, "l2norm": 30000}
    assert compared(binfile(golden, data=False, **figures), golden).verdict == "match"
    assert compared(binfile(golden, data=False, **figures), target).verdict == "differs"
