import os
from pathlib import Path

import numpy as np
import pytest
import simulator
from ascend_runner import _native
from helpers import compile_c
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


os.environ["ASCEND_HOME_PATH"] = str(simulator.ROOT)

# Where the order of streams matters, the simulator runs under several seeds.
SEEDED = {
    "test_aicpu",
    "test_copy",
    "test_python_operator",
    "test_tiled",
    "test_dynamic",
    "test_runner",
    "test_streams",
    "test_variables",
    "test_tensors",
    "test_dump",
    "test_watching",
}
NPU_ONLY = {"test_npu_launch", "test_npu_faults"}


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        module = metafunc.module.__name__
        seeds = [1, 2, 3] if module in SEEDED | NPU_ONLY else [1]
        params = seeds if module in NPU_ONLY else [None, *seeds]
        ids = [f"sim{seed}" if seed else "cpu" for seed in params]
        metafunc.parametrize("device", params, ids=ids, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    if request.param is None:
        return "cpu"
    simulator.set("seed", request.param)
    monkeypatch.setenv("ACL_SIM", f"seed={request.param}")
    return "npu:0"


@pytest.fixture(autouse=True)
def _nothing_undefined():
    yield
    simulator.reset()
    _native.drain()
    assert simulator.take_violations() == []


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """The C kernels of kernels.c."""
    source = Path(__file__).with_name("kernels.c").read_text()
    return compile_c(source, tmp_path_factory.mktemp("kernels ü") / "kernels.so")


@pytest.fixture(scope="session")
def shared():
    """Reference files from other projects, which are kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "samples").is_dir():
        pytest.skip("the outside reference files are not beside this checkout")
    return folder
