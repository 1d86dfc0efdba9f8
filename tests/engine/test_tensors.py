import gc
import sys
import weakref

import ascend_runner as ar
import numpy as np
import pytest
from helpers import BF16, DTYPES, assert_same, graph_of, random_array, slow_graph

pytestmark = pytest.mark.interleaved


class Foreign:
    """Another library's tensor, of which we know only the protocol."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_to_a_device_and_back(device, rng, dtype, shape):
    x = random_array(rng, shape, dtype)
    tensor = ar.tensor(x, device)
    assert (tensor.shape, tensor.logical_shape, tensor.dtype) == (shape, shape, dtype)
    assert (tensor.device, tensor.format, tensor.nbytes) == (device, "ND", x.nbytes)
    assert_same(tensor.numpy(), x)
    assert_same(np.asarray(tensor), x)


def test_tensors_stay_on_the_device_between_runs(device):
    x = np.arange(3, dtype="int32")
    runner, tensor = ar.Runner(graph_of(lambda x: x * 2, x), device), ar.tensor(x, device)
    for _ in range(3):
        tensor = runner(x0=tensor)["y0"]
        assert isinstance(tensor, ar.Tensor)
    assert_same(tensor.numpy(), x * 8)
    with pytest.raises(ar.Error, match=r"given int32\[2\], expected int32\[3\]"):
        tensor.copy_from(x[:2])


def test_a_blocked_tensor_carries_its_format_and_built_in_operators_refuse_it(device):
    stored = np.zeros((1, 2, 16, 16), "float16")
    tensor = ar.tensor(stored, device, format="FRACTAL_NZ", logical_shape=(5, 20))
    assert (tensor.format, tensor.shape, tensor.logical_shape) == (
        "FRACTAL_NZ",
        stored.shape,
        (5, 20),
    )
    with pytest.raises(ar.Error, match=r"in FRACTAL_NZ, expected .* in ND"):
        ar.Runner(graph_of(lambda x: -x, stored), device)(x0=tensor)
    for use in (ar.empty(stored.shape, "float16").copy_from, lambda t: ar.Graph().constant("w", t)):
        with pytest.raises(ar.Error, match="in FRACTAL_NZ, expected"):
            use(tensor)
    with pytest.raises(ar.Error, match=r"not how a tensor of shape \[5, 40\] is stored"):
        ar.tensor(stored, device, format="FRACTAL_NZ", logical_shape=(5, 40))


@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != BF16], ids=str)
def test_dlpack_shares_memory_with_numpy_both_ways(rng, wrap, dtype):
    x = random_array(rng, (2, 3), dtype)
    tensor = ar.from_dlpack(wrap(x))
    back = np.from_dlpack(wrap(tensor))
    assert tensor.address == x.ctypes.data == back.ctypes.data
    assert_same(back, x)
    assert np.from_dlpack(tensor, copy=True).ctypes.data != tensor.address


def test_bfloat16_crosses_dlpack_and_foreign_tensors_are_inputs(device, rng):
    x = random_array(rng, 5, BF16)
    runner = ar.Runner(graph_of(lambda x: -x, x), device)
    assert_same(runner(x0=Foreign(ar.tensor(x)))["y0"], -x)


def test_an_export_waits_for_the_run():
    ones = np.ones((256, 256), "float32")
    run = ar.Runner(slow_graph()).setup().submit(x=ones)
    assert_same(np.from_dlpack(run.outputs["y"]), ones)


def test_what_cannot_be_shared_is_refused():
    x = np.ones((4, 4), "float32")
    with pytest.raises(ar.Error, match="strides"):
        ar.from_dlpack(Foreign(x.T))
    with pytest.raises(ar.Error, match="__dlpack__"):
        ar.from_dlpack([1, 2])
    x.flags.writeable = False
    tensor = ar.from_dlpack(Foreign(x))
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(ar.Error, match="read-only"):
        tensor.copy_from(x)


def test_a_producer_lives_exactly_as_long_as_its_views():
    x = np.arange(4.0)
    references = sys.getrefcount(x)
    for _ in range(1000):
        ar.from_dlpack(Foreign(x)).__dlpack__()
    view = np.from_dlpack(ar.from_dlpack(Foreign(x)))
    assert sys.getrefcount(x) == references + 1
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert view.tolist() == [0, 1, 2, 3]
    del view
    ar.memory.align(0)  # A release from outside our module waits for the next call into it.
    assert alive() is None
