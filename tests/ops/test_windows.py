"""Convolution, pooling, resizing, attention and einsum, against PyTorch and NumPy."""

import ascend_runner as ar
import numpy as np
import pytest
import torch
from ascend_runner import ops
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3}


def run(function, arrays, device="cpu", constants=0, **options):
    """The last `constants` arrays are weights. The others' axes are dynamic."""
    g, count = ar.Graph("G"), len(arrays) - constants
    inputs = {f"x{at}": x for at, x in enumerate(arrays[:count])}
    values = [
        g.input(name, [f"{name}{at}" for at in range(x.ndim)], x.dtype)
        for name, x in inputs.items()
    ]
    g.output(
        "y", function(*values, *(g.constant(f"w{at}", x) for at, x in enumerate(arrays[count:])))
    )
    return ar.Runner(g, device, **options)(inputs)["y"]


def check(ours, theirs, shapes, device="cpu", dtype="float32", **options):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    try:
        expected = theirs(*(torch.from_numpy(x).double() for x in arrays)).numpy()
    except RuntimeError:
        assume(False)
    actual = run(ours, arrays, device, **options)
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    scale = abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCES[dtype] * scale)


def each_axis(data, rank, least, most):
    return data.draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))


def window(data):
    """Lengths, kernel, strides, pads and dilations."""
    rank = data.draw(st.integers(1, 3))
    ranges = (1, [70, 21, 7][rank - 1]), (1, 4), (1, 3), (0, 3), (1, 2)
    return rank, *(each_axis(data, rank, *ends) for ends in ranges)


def dtype_for(data, device):
    return data.draw(st.sampled_from(["float32", "float16", *["float64"] * (device == "cpu")]))


@settings(max_examples=150)
@given(
    st.data(), st.integers(1, 3), st.integers(1, 4), st.integers(1, 9), st.booleans(), st.booleans()
)
def test_conv(device, data, groups, inputs, outputs, is_transposed, is_constant):
    rank, lengths, kernel, stride, padding, dilation = window(data)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    name, weight = "conv", (groups * outputs, inputs, *kernel)
    if is_transposed:
        name, weight = "conv_transpose", (groups * inputs, outputs, *kernel)
        options["output_padding"] = [data.draw(st.integers(0, step - 1)) for step in stride]
    check(
        lambda *xs: getattr(ops, name)(*xs, **options),
        lambda *xs: getattr(functional, f"{name}{rank}d")(*xs, **options),
        [(2, groups * inputs, *lengths), weight, (groups * outputs,)],
        device,
        dtype_for(data, device),
        constants=2 * is_constant,
    )


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("x", "weight", "stride"),
    [
        ((1, 70, 33, 45), (50, 70, 3, 3), 1),
        ((3, 700, 7, 7), (131, 700, 1, 1), 1),
        ((1, 3, 120, 99), (20, 3, 7, 7), 2),
        ((2, 200, 15, 14), (200, 1, 5, 5), 2),
        ((1, 3, 64, 64), (30, 3, 17, 17), 16),
    ],
)
def test_large_convolutions_with_all_that_fuses(x, weight, stride, optimize):
    options = {"stride": stride, "padding": weight[2] // 2, "groups": x[1] // weight[1]}
    y = (x[0], weight[0], *((length - 1) // stride + 1 for length in x[2:]))
    shapes = [x, weight, y[1:2], (y[1], 1, 1), (y[1], 1, 1)]
    for ours, theirs in (
        (ops.silu, functional.silu),
        (lambda y: ops.clip(y, -1, 6), lambda y: y.clamp(-1, 6)),
    ):

        def block(conv, active):
            return lambda x, w, b, scale, shift: active(
                conv(x, w / 8, b, **options) * scale + shift + conv(x, w / 4, **options)
            )

        check(
            block(ops.conv, ours),
            block(functional.conv2d, theirs),
            shapes,
            constants=4,
            optimize=optimize,
        )


def test_padding_by_name_and_by_pair(device):
    shapes = [(1, 2, 6, 7), (3, 2, 2, 4)]
    check(
        lambda x, w: ops.conv(x, w, padding="same"),
        lambda x, w: functional.conv2d(functional.pad(x, (1, 2, 0, 1)), w),
        shapes,
        device,
    )
    check(
        lambda x, w: ops.conv(x, w, padding=[(3, 0), (1, 2)]),
        lambda x, w: functional.conv2d(functional.pad(x, (1, 2, 3, 0)), w),
        shapes,
        device,
    )
    check(
        lambda x, w: ops.conv(x, w, padding=300, dilation=190),
        lambda x, w: functional.conv2d(x, w, None, 1, 300, 190),
        shapes,
        device,
    )


@settings(max_examples=150)
@given(st.data(), st.sampled_from(["max", "avg"]), st.booleans(), st.booleans())
def test_pools(device, data, kind, ceil_mode, counts_pads):
    rank, lengths, kernel, stride, padding, dilation = window(data)
    padding = [min(pad, size // 2) for pad, size in zip(padding, kernel, strict=True)]
    options = {"dilation": dilation} if kind == "max" else {"count_include_pad": counts_pads}
    options |= {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    check(
        lambda x: getattr(ops, f"{kind}_pool")(x, kernel, **options),
        lambda x: getattr(functional, f"{kind}_pool{rank}d")(x, kernel, **options),
        [(2, 3, *lengths)],
        device,
        dtype_for(data, device),
    )


def test_a_nan_stays_in_the_windows_that_hold_it(device):
    x = np.arange(60, dtype="float32").reshape(1, 1, 6, 10)
    x[0, 0, 2, 9] = x[0, 0, 4, 3] = np.nan
    weight, tensor = np.ones((1, 1, 3, 3), "float32"), torch.from_numpy(x)
    np.testing.assert_array_equal(
        run(lambda x: ops.max_pool(x, 3, 1, 1), [x], device), functional.max_pool2d(tensor, 3, 1, 1)
    )
    convolved = functional.conv2d(
        tensor.double(), torch.from_numpy(weight).double(), padding=1
    ).relu()
    np.testing.assert_array_equal(
        run(lambda x: ops.relu(ops.conv(x, weight, padding=1)), [x], device), convolved
    )


@settings(max_examples=80)
@given(
    st.data(), st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]), st.booleans()
)
def test_resize(device, data, mode, by_size):
    options = (
        {"size": each_axis(data, 2, 1, 19)}
        if by_size
        else {"scale_factor": data.draw(st.sampled_from([0.5, 1.25, 2, 4]))}
    )
    if mode.startswith("bi"):
        options[data.draw(st.sampled_from(["align_corners", "antialias"]))] = data.draw(
            st.booleans()
        )
    check(
        lambda x: ops.resize(x, mode=mode, **options),
        lambda x: functional.interpolate(x.float(), mode=mode, **options),
        [(2, 2, *each_axis(data, 2, 4, 12))],
        device,
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(device, is_causal):
    shapes = [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6), *[(5, 7)] * (not is_causal)]

    def ours(*xs):
        return ops.attention(
            *(x.reshape(shape) for x, shape in zip(xs, shapes, strict=True)), is_causal=is_causal
        )

    check(
        ours,
        lambda *xs: functional.scaled_dot_product_attention(
            *xs, is_causal=is_causal, enable_gqa=True
        ),
        shapes,
        device,
    )


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 1, 6, 5)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("ii", [(3, 3)]),
        ("i,j->ji", [(3,), (4,)]),
        ("abc,cd,eb->ea", [(2, 3, 4), (4, 5), (6, 3)]),
        ("...c,...cxy->y...x", [(2, 1, 4), (3, 4, 5, 2)]),
        ("bA", [(2, 3)]),
    ],
)
def test_einsum(device, subscripts, shapes):
    check(
        lambda *xs: ops.einsum(subscripts, *xs),
        lambda *xs: torch.einsum(subscripts, *xs),
        shapes,
        device,
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.conv(x, np.ones((2, 2, 1, 1), "float32")), "channels .* 3 and 2"),
        (lambda x: ops.conv(x, np.ones((2, 3, 9, 1), "float32")), "shorter than the window"),
        (lambda x: ops.conv(x, np.ones((2, 3, 1, 1), "float32"), stride=0), "strides"),
        (lambda x: ops.conv(x, np.ones((2, 1, 1, 1), "float32"), groups=3), "3 groups"),
        (lambda x: ops.conv(x, np.ones((2, 3, 1, 1), "float32"), padding=-1), "pads of at least 0"),
        (lambda x: ops.conv_transpose(x, np.ones((3, 1, 1, 1), "float32"), padding=3), "trim more"),
        (lambda x: ops.max_pool(x, [2, 2, 2]), "expected one number or 2"),
        (lambda x: ops.resize(x, 2, 2), "either size or scale_factor"),
        (lambda x: ops.resize(x, scale_factor=-1), "above 0"),
        (lambda x: ops.einsum("ab->b", x), "has 4 axes"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ar.Error, match=message):
        run(function, [np.ones((1, 3, 4, 4), "float32")])
