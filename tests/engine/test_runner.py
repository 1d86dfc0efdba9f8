import logging
import re
from concurrent.futures import ThreadPoolExecutor

import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import assert_close, assert_same, random_array, run_python, slow_graph, softmax

pytestmark = pytest.mark.interleaved

WEIGHTS = np.random.default_rng(1).standard_normal((64, 64), dtype="float32") / 8


def block():
    g = ar.Graph("Block")
    x = g.input("x", ("n", 64), "float32")
    with g.scope("Mlp"):
        h = ops.tanh(x @ g.constant("w", WEIGHTS))
    with g.stream(1):
        s = ops.softmax(x, axis=-1)
    g.output("y", h + s)
    return g


def expected(x, axis=-1):
    x = x.astype("float64")
    return np.tanh(x @ WEIGHTS) + softmax(x, axis)


@pytest.fixture
def runner(device):
    return ar.Runner(block(), device)


@pytest.fixture
def x(rng):
    return random_array(rng, (8, 64), "float32")


def test_calls_take_keywords_or_a_dict_and_any_length(runner, x):
    for rows in (8, 1, 0):
        assert_close(runner(x=x[:rows])["y"], expected(x[:rows]))
    assert_same(runner({"x": x})["y"], runner(x=x)["y"])


def test_arrays_in_any_memory_layout(runner, x):
    misaligned = np.zeros(x.nbytes + 1, "uint8")[1:].view("float32").reshape(x.shape)
    misaligned[:] = x
    read_only = np.frombuffer(x.tobytes(), "float32").reshape(x.shape)
    strided = x.repeat(2, axis=1)[:, ::2]
    for given in (
        np.asfortranarray(x),
        strided,
        x.astype(">f4"),
        misaligned,
        read_only,
        x.tolist(),
    ):
        assert_same(runner(x=given)["y"], runner(x=x)["y"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r'input "x" is missing; expected float32\[n, 64\]'),
        ({"x": WEIGHTS, "z": WEIGHTS}, r"no input 'z'; the inputs are \[\"x\"\]"),
        ({"x": np.ones((8, 64))}, r'"x": given float64\[8, 64\], expected float32\[n, 64\]'),
        ({"x": WEIGHTS[0]}, r"given float32\[64\], expected float32\[n, 64\]"),
        ({"x": WEIGHTS[:, 1:]}, r"given float32\[64, 63\]"),
        ({"x": None}, 'input "x": given None'),
        ({"x": np.ma.masked_less(WEIGHTS, 0)}, "masked"),
        ([WEIGHTS], "expected a dict"),
    ],
)
def test_bad_inputs_are_named(runner, inputs, message):
    with pytest.raises(ar.Error, match=message):
        runner(inputs)


def test_python_numbers_are_converted_exactly_or_refused():
    g = ar.Graph("G")
    g.output("y", g.input("x", (1, "n"), "uint64") + g.input("small", (1, "n"), "uint8"))
    runner = ar.Runner(g)
    assert runner(small=[[1, 1]], x=[[2**64 - 2, 1]])["y"].tolist() == [[2**64 - 1, 2]]
    for small in ([[300]], [np.array([300])], [[-1]]):
        with pytest.raises(ar.Error, match=r'"small".*uint8 values'):
            runner(x=[[1]], small=small)


def test_a_named_dimension_is_equal_everywhere(device):
    g = ar.Graph("G")
    g.output("z", g.input("x", "n", "int32") + g.input("y", "n", "int32"))
    with pytest.raises(ar.Error, match='"y": dimension "n" is 1 here, but 2 in "x"'):
        ar.Runner(g, device)(x=[1, 2], y=[1])
    with pytest.raises(ar.Error, match="expected int32 values"):
        ar.Runner(g, device)(x=[1.5], y=[1])


@pytest.mark.parametrize("name", ["npu:7", "gpu", 0])
def test_an_absent_device_is_never_the_cpu(name):
    with pytest.raises(ar.Error, match=str(name)):
        ar.Runner(block(), name)


def test_setup_plans_and_runs_nothing(runner, x):
    plan = runner.setup(x=(8, 64))
    assert plan.tasks[0].info == (
        "MatMul IN[DT_FLOAT ND[8, 64],DT_FLOAT ND[64, 64]] OUT[DT_FLOAT ND[8, 64]]"
    )
    assert [task.stream for task in plan.tasks] == [0, 0, 1, 0]
    assert plan.waits == [(3, 2)]
    assert plan.outputs == {"y": ((8, 64), np.dtype("float32"))}
    # Three tensors of 2,048 bytes, each with AscendCL's 32 bytes of padding.
    # In program order two are alive at once, but stream 1 may run beside the other two.
    assert (plan.intermediate_size, plan.lower_bound) == (3 * 2560, 2 * 2560)
    assert plan.workspace_size == sum(plan.stream_sizes) + plan.intermediate_size
    assert runner.stats.executes == 0
    for fact in ("waits for task 2 on stream 1", "lower bound: 5120", plan.tasks[1].info, __file__):
        assert fact in plan.explain()
    for _ in range(3):
        assert_close(plan.execute(x=x)["y"], expected(x))


def test_streams_have_scratch_of_their_own():
    """The CPU widens the left operand of a float16 product into scratch."""
    g = ar.Graph("G")
    for stream, depth in [(0, 500), (2, 700), (0, 100)]:
        x = g.input(f"x{depth}", (1, depth), "float16")
        with g.stream(stream):
            g.output(f"y{depth}", x @ x.reshape(-1, 1))
    plan = ar.Runner(g).setup()
    assert plan.stream_sizes == [2048, 0, 3072]
    assert plan.stream_offsets == [0, 2048, 2048]
    assert plan.tasks[1].args[-1] == ("scratch", "workspace", 2048, 2800)


def test_sizes_past_32_bits_are_planned_without_allocating(device):
    g = ar.Graph("G")
    x = g.input("x", ("n", "m"), "int8")
    g.output("y", (-x)[:1, :1])
    runner = ar.Runner(g, device)
    assert runner.setup(x=(147456, 32768)).tasks[0].args[1][3] == 4_831_838_208
    with pytest.raises(ar.Error, match="overflows 64 bits"):
        runner.setup(x=(2**32, 2**32))


def test_memory_that_cannot_be_had_is_an_error(device):
    g = ar.Graph("G")
    g.output("y", ops.broadcast_to(g.input("x", (), "int8"), 2**60))
    with pytest.raises(ar.Error, match=r'output "y": .*out of memory'):
        ar.Runner(g, device)(x=1)


def test_the_callers_outputs_and_workspace(runner, device, x):
    plan = runner.setup(x=x)
    y = ar.empty((8, 64), "float32", device)
    for spare in (0, 1000):
        workspace = ar.tensor(np.full(plan.workspace_size + spare, 0xFF, "uint8"), device)
        assert plan.execute(x=x, outputs={"y": y}, workspace=workspace)["y"] is y
        assert_close(y.numpy(), expected(x))
        after = workspace.numpy()
        assert (after[plan.workspace_size :] == 0xFF).all()
        assert (after != 0xFF).any()


def test_numpy_arrays_as_outputs_on_the_cpu(x):
    plan, y = ar.Runner(block()).setup(x=x), np.zeros((8, 64), "float32")
    plan.execute(x=x, outputs={"y": y}, workspace=np.empty(plan.workspace_size, "uint8"))
    assert_close(y, expected(x))
    with pytest.raises(ar.Error, match=r'output "y" is written.*share memory with input "x"'):
        plan.execute(x=y, outputs={"y": y})
    with pytest.raises(ar.Error, match=r'output "y".*C-contiguous'):
        plan.execute(x=x, outputs={"y": np.asfortranarray(y)})
    y.flags.writeable = False
    with pytest.raises(ar.Error, match=r'output "y".*read-only'):
        plan.execute(x=x, outputs={"y": y})


def test_bad_memory_is_refused_before_any_launch(runner, device, x):
    plan = runner.setup(x=x)
    size = plan.workspace_size
    with pytest.raises(ar.Error, match=f"workspace: given {size - 1} bytes, expected {size}"):
        plan.execute(x=x, workspace=ar.empty(size - 1, "uint8", device))
    with pytest.raises(ar.Error, match=r'"x": given float32\[4, 64\].*for float32\[8, 64\]'):
        plan.submit(x=x[:4])
    with pytest.raises(ar.Error, match=r'output "y": given float32\[64, 8\]'):
        plan.bind(x=x, outputs={"y": ar.empty((64, 8), "float32", device)})
    assert runner.stats.executes == 0


def test_one_thread_binds_while_another_launches(runner, rng):
    plan, batches = runner.setup(x=(8, 64)), random_array(rng, (50, 8, 64), "float32")
    with ThreadPoolExecutor(1) as binder:
        runs = [binding.submit() for binding in binder.map(lambda x: plan.bind(x=x), batches)]
    for run, x in zip(runs, batches, strict=True):
        assert_close(run.wait()["y"], expected(x))
        assert run.done


def test_threads_share_a_runner(runner, rng):
    inputs = [random_array(rng, (1 + index % 90, 64), "float32") for index in range(400)]
    with ThreadPoolExecutor(8) as threads:
        for x, outputs in zip(inputs, threads.map(lambda x: runner(x=x), inputs), strict=True):
            assert_close(outputs["y"], expected(x), scale=2)


def test_a_wait_can_time_out(device):
    runner, x = ar.Runner(slow_graph(), device), np.ones((256, 256), "float32")
    last = [runner.setup().submit(x=x) for _ in range(5)][-1]
    with pytest.raises(ar.Error, match="has not ended"):
        last.wait(timeout=0)
    assert_same(last.wait()["y"], x)
    assert runner.stats.sync_seconds > 0


def test_the_plan_cache_is_bounded_and_keeps_what_is_used(device, x):
    runner = ar.Runner(block(), device, cache_size=2)
    for rows in (1, 2, 1, 3, 1, 2):
        assert_close(runner(x=x[:rows])["y"], expected(x[:rows]))
    stats = runner.stats
    assert (stats.cache_hits, stats.cache_misses, stats.cache_evictions) == (2, 4, 2)
    assert (stats.cached_plans, stats.setups, stats.executes, stats.syncs) == (2, 6, 6, 6)
    assert min(stats.setup_seconds, stats.execute_seconds) > 0


def test_changing_a_parameter_plans_again(runner, x):
    before = runner.setup(x=x)
    runner.set_params(runner.nodes[2], axis=0)
    assert_close(runner(x=x)["y"], expected(x, axis=0))
    assert_close(before.execute(x=x)["y"], expected(x))
    for params, message in [({"axis": 5}, "out of range"), ({"axes": 1}, 'no parameter "axes"')]:
        with pytest.raises(ar.Error, match=f"SoftmaxOperation.*{message}"):
            runner.set_params(runner.nodes[2].name, **params)
    assert_close(runner(x=x)["y"], expected(x, axis=0))


def test_a_changed_parameter_changes_later_shapes(device):
    g = ar.Graph("G")
    total = g.input("x", (2, 3), "int64").sum(0)
    g.output("y", -total)
    runner, other = ar.Runner(g, device), ar.Runner(g, device)
    runner.set_params(total, axis=1, keepdims=True)
    assert runner(x=np.ones((2, 3), int))["y"].tolist() == [[-3], [-3]]
    assert other(x=np.ones((2, 3), int))["y"].tolist() == [-2, -2, -2]


def test_logging_has_atbs_prefix_and_traces_arguments(runner, device, x, caplog):
    runner(x=x)
    assert not caplog.records
    on_device = ar.tensor(x[:2], device)
    with caplog.at_level(logging.DEBUG, "ascend_runner"):
        runner(x=on_device)
    planned, *traced = caplog.records
    assert (planned.levelname, len(traced)) == ("INFO", 4)
    assert all(re.match(r"BlockRunner_\d+:1 ", record.message) for record in caplog.records)
    assert runner.nodes[0].name in traced[0].message
    assert f'input "x" at {on_device.address:#x}' in traced[0].message


def test_a_forked_child_can_use_the_cpu():
    output = run_python("""
        import os, numpy as np, ascend_runner as ar
        g = ar.Graph("G")
        x = g.input("x", (300, 300), "float32")
        with g.stream(1):
            square = x @ x
        g.output("y", square + x)
        runner, ones = ar.Runner(g), np.ones((300, 300), "float32")
        runner(x=ones)
        if os.fork() == 0:
            print(runner(x=ones)["y"][0, 0], flush=True)
            os._exit(0)
        os.wait()
    """)
    assert output == "301.0\n"
