"""How the npu device launches: executors, captures, threads and resources. All on the simulator."""

import ctypes
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import ascend_runner as ar
import numpy as np
import pytest
import simulator
from ascend_runner import ops
from helpers import assert_close, assert_same, evaluate, graph_of, random_array, run_python
from tiny_models import write_model

pytestmark = [pytest.mark.interleaved, pytest.mark.npu_only]

X = np.linspace(-1, 1, 24, dtype="float32").reshape(4, 6)


def two_streams():
    g = ar.Graph("G")
    x = g.input("x", ("n", 6), "float32")
    h = ops.sin(x)
    with g.stream(1):
        side = ops.tanh(ops.exp(h))
    g.output("y", ops.cos(h) + side)
    return g


def expected(x):
    return np.cos(np.sin(x)) + np.tanh(np.exp(np.sin(x)))


def calls_of(action):
    gc.collect()  # Earlier tests' garbage makes calls when it is freed.
    before = simulator.calls()
    action()
    return simulator.calls() - before


def steady_calls(runner, device):
    """The calls of one launch of a binding that has been run before, on new data each time."""
    x = ar.tensor(X, device)
    binding = runner.setup(x=x).bind(x=x)
    for scale in range(4):
        x.copy_from(X * scale)
        calls = calls_of(binding.execute)
        assert_close(binding.outputs["y"].numpy(), expected(X * scale))
    return calls


def first_phases(calls):
    return {name: count for name, count in calls.items() if name.endswith("GetWorkspaceSize")}


def test_setup_queues_nothing_and_takes_scratch_from_the_first_phase(device):
    runner = ar.Runner(graph_of(lambda x: x @ x.reshape(6, 4), X), device)
    calls = calls_of(runner.setup)
    assert first_phases(calls) == {"aclnnMatmulGetWorkspaceSize": 1}
    assert not {"aclnnMatmul", "aclrtMalloc", "aclrtCreateStream"} & set(calls)
    assert runner.setup().stream_sizes == [ar.memory.align(1000 + 32)]


def test_executors_are_reused_with_new_addresses(device):
    runner = ar.Runner(two_streams(), device, capture=False)
    assert first_phases(steady_calls(runner, device)) == {}
    moved = ar.tensor(-X, device)
    calls = calls_of(lambda: assert_close(runner(x=moved)["y"].numpy(), expected(-X)))
    assert (first_phases(calls), calls["aclSetTensorAddr"] > 0) == ({}, True)


def test_an_executor_that_cannot_be_reused_is_rebuilt(device):
    simulator.set("single_use:aclnnExp")
    calls = steady_calls(ar.Runner(two_streams(), device, capture=False), device)
    assert first_phases(calls) == {"aclnnExpGetWorkspaceSize": 1}
    assert calls["aclSetAclOpExecutorRepeatable"] == 0
    runner = ar.Runner(two_streams(), device, capture=False, reuse_executors=False)
    assert len(first_phases(steady_calls(runner, device))) == 5


def test_a_launch_whose_addresses_recur_is_replayed(device):
    calls = steady_calls(ar.Runner(two_streams(), device), device)
    assert calls["aclmdlRIExecuteAsync"] == 1
    assert not [name for name in calls if name.startswith("aclnn")]


def test_plain_calls_with_arrays_are_replayed_too(device):
    runner = ar.Runner(two_streams(), device)
    for scale in range(8):
        calls = calls_of(lambda s=scale: assert_close(runner(x=X * s)["y"], expected(X * s)))
    assert (calls["aclmdlRIExecuteAsync"], calls["aclrtMalloc"]) == (1, 0)


@pytest.mark.parametrize(("operator", "replays"), [("Sin", 1), ("Exp", 2), ("Add", 1)])
def test_a_node_that_cannot_be_captured_splits_the_capture(device, operator, replays):
    simulator.set(f"synchronises:aclnn{operator}")
    calls = steady_calls(ar.Runner(two_streams(), device), device)
    assert calls["aclmdlRIExecuteAsync"] == replays
    assert [name for name in calls if name.startswith("aclnn")] == [f"aclnn{operator}"]


def test_a_chip_without_capture_launches_each_task(device):
    simulator.set("aclmdlRICaptureBegin", 207000)
    calls = steady_calls(ar.Runner(two_streams(), device), device)
    assert (calls["aclmdlRICaptureBegin"], calls["aclnnTanh"]) == (0, 1)


@pytest.mark.parametrize("code", [207001, 207005, 207007, 207008, 207009, 207010, 207018])
def test_a_capture_that_runs_short_does_not_fail_the_run(device, code):
    simulator.set("aclmdlRICaptureBegin", code)
    calls = steady_calls(ar.Runner(two_streams(), device), device)
    assert (calls["aclmdlRIExecuteAsync"], calls["aclnnTanh"]) == (0, 1)


def test_each_queued_replay_reports_its_own_bad_index(device):
    g = ar.Graph("G")
    turn = g.variable("turn", np.zeros((), "int32"))
    indices = g.constant("indices", np.array([0, 1, 2, 3, 9, 0], "int32"))
    g.output("y", g.constant("x", X)[indices[turn]])
    turn += 1
    binding = ar.Runner(g, device).setup().bind()
    simulator.set("paused")
    runs = [binding.submit() for _ in range(6)]
    simulator.set("paused", 0)
    with pytest.raises(ar.Error, match=r"^GatherOperation.*index 9"):
        runs[4].wait()
    with pytest.raises(ar.Error, match="earlier run"):
        runs[5].wait()
    assert all(run.done for run in runs)


def test_a_captured_decode_step_does_not_grow_with_the_layers(device, tmp_path):
    totals = []
    for layers in (1, 4):
        write_model(tmp_path, num_hidden_layers=layers)
        steps = ar.Decoder(tmp_path, device=device).steps([2, 3], 9)
        totals.append([calls_of(steps.__next__) for _ in range(5)][-1])
    for calls in totals:
        del calls["aclrtSetCurrentContext"]  # That depends on what the thread did last.
    assert totals[0] == totals[1]
    assert totals[0]["aclmdlRIExecuteAsync"] == 1


def test_a_dump_adds_no_stream_synchronisation(device, tmp_path):
    runner = ar.Runner(two_streams(), device)
    plain = calls_of(lambda: runner(x=X))
    before = simulator.calls()
    with ar.dump(tmp_path):
        runner(x=X)
    dumped = simulator.calls() - before
    for name in ("aclrtSynchronizeStream", "aclrtMemcpy"):
        assert dumped[name] == plain[name] == 2
    assert dumped["aclrtMemcpyAsync"] == 11


def test_the_simulator_exposes_a_missing_wait(device):
    runner = ar.Runner(two_streams(), device, capture=False)
    simulator.set("ignore_waits")
    results = [(runner(x=X * scale)["y"], expected(X * scale)) for scale in range(20)]
    assert not all(np.allclose(actual, right, atol=1e-5) for actual, right in results)


def test_a_download_waits_for_a_stalled_stream(device):
    plan, y = ar.Runner(two_streams(), device).setup(x=X), ar.tensor(0 * X, device)
    simulator.set("paused")
    plan.submit(x=X, outputs={"y": y})
    with ThreadPoolExecutor(1) as reader:
        download = reader.submit(y.numpy)
        time.sleep(0.05)
        was_early = download.done()
        simulator.set("paused", 0)
    assert not was_early
    assert_close(download.result(), expected(X))


def test_a_queued_run_keeps_its_input_and_its_memory(device):
    source = X.copy()
    simulator.set("paused")
    y = ar.Runner(two_streams(), device).setup(x=X).submit(x=source).outputs["y"]
    source[:] = 0
    gc.collect()
    # These would land in the run's input and workspace, had those been let go.
    others = [ar.tensor(np.full(size, 7, "uint8"), device) for size in range(64, 4096, 64)]
    simulator.set("paused", 0)
    assert_close(y.numpy(), expected(X))
    assert all((other.numpy() == 7).all() for other in others)


def test_a_thousand_launches_need_at_most_two_workspaces(device):
    g = ar.Graph("G")
    rows = ops.broadcast_to(g.input("x", 1, "float32"), 16 << 20)
    g.output("y", rows[:1])
    plan, before, peak = ar.Runner(g, "npu:1").setup(), simulator.live().get("bytes", 0), 0
    # The results do not matter here, and filling the workspace each time would take minutes.
    simulator.set("idle:aclnnInplaceCopy")
    for number in range(1000):
        run = plan.submit(x=[number])
        peak = max(peak, simulator.live()["bytes"] - before)
    run.wait()
    assert 64 << 20 <= plan.workspace_size <= peak < 2 * plan.workspace_size


def test_many_shapes_stay_within_eight_streams(device):
    gc.collect()
    simulator.set("streams", 8)
    runner, before = ar.Runner(two_streams(), "npu:1"), simulator.calls()
    for rows in range(1, 201):
        x = np.resize(X, (rows, 6))
        binding = runner.setup(x=x).bind(x=x)
        for _ in range(3):
            assert_close(binding.execute()["y"], expected(x))
    assert (simulator.calls() - before)["aclmdlRIExecuteAsync"] > 100

    g = ar.Graph("Wide")
    x = g.input("x", 1, "float32")
    for stream in range(9):
        with g.stream(stream):
            g.output(f"y{stream}", -x)
    with pytest.raises(ar.Error, match=r"needs 9 streams.*207008 \(out of streams\)"):
        ar.Runner(g, "npu:1")(x=[1])
    assert_close(runner(x=X)["y"], expected(X))


def test_idle_memory_gives_way_and_captures_go_before_their_memory(device):
    gc.collect()
    device = "npu:1"  # Other tests' operators keep npu:0 open, with idle memory of its own.
    x = ar.tensor(np.ones((1 << 16, 6), "float32"), device)
    runner = ar.Runner(two_streams(), device)
    for _ in range(4):
        runner(x=x)
    captures = simulator.live()["captures"]
    del x
    simulator.set("memory", simulator.live()["bytes"])
    assert ar.empty(2 << 20, "uint8", device).nbytes
    assert simulator.live().get("captures", 0) < captures


def test_allocate_launch_and_free_on_three_threads(device):
    def on_a_new_thread(function):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function).result()

    gc.collect()
    before = simulator.live()
    held = on_a_new_thread(lambda: [ar.Runner(two_streams(), "npu:1"), ar.tensor(X, "npu:1")])
    assert_close(on_a_new_thread(lambda: held[0](x=held[1])["y"].numpy()), expected(X))
    on_a_new_thread(held.clear)
    assert simulator.live() == before


def test_another_librarys_context_is_left_as_it_was(device):
    acl, theirs, current = simulator.library(), ctypes.c_void_p(), ctypes.c_void_p()
    acl.aclInit(None)
    assert acl.aclrtSetDevice(1) == acl.aclrtGetCurrentContext(ctypes.byref(theirs)) == 0
    calls = calls_of(lambda: ar.Runner(two_streams(), "npu:1")(x=X))
    assert acl.aclrtGetCurrentContext(ctypes.byref(current)) == 0
    assert current.value == theirs.value
    assert calls["aclrtResetDevice"] == calls["aclFinalize"] == 0
    assert acl.aclrtResetDevice(1) == 0


def test_a_library_that_adopts_our_context_can_go_on_using_it(device):
    def on_a_new_thread():
        acl, stream = simulator.library(), ctypes.c_void_p()
        runner = ar.Runner(two_streams(), "npu:1")
        assert acl.aclrtCreateStream(ctypes.byref(stream)) == 0
        del runner
        gc.collect()
        assert acl.aclrtSynchronizeStream(stream) == acl.aclrtDestroyStream(stream) == 0

    with ThreadPoolExecutor(1) as thread:
        thread.submit(on_a_new_thread).result()
    assert calls_of(lambda: ar.Runner(two_streams(), "npu:1")(x=X))["aclrtCreateContext"] == 0


def test_negative_indices_into_an_axis_that_float32_cannot_count():
    g = ar.Graph()
    g.output("y", ops.take(g.input("x", 2**24 + 1, "uint8"), np.array([-1], "int32")))
    x = np.zeros(2**24 + 1, "uint8")
    x[-1] = 7
    assert ar.Runner(g, "npu:0")(x=x)["y"] == 7


def test_tensors_belong_to_one_device(device):
    runner = ar.Runner(two_streams(), device)
    for other in ("cpu", "npu:1"):
        with pytest.raises(ar.Error, match=f"given a tensor on {other}, expected one on npu:0"):
            runner(x=ar.tensor(X, other))
        assert_close(runner(x=ar.tensor(ar.tensor(X, other), device))["y"].numpy(), expected(X))
    with pytest.raises(ar.Error, match="npu:0 cannot use host memory"):
        runner.setup(x=X).execute(x=X, outputs={"y": X.copy()})


def test_dlpack_tells_device_memory_from_the_hosts(device):
    tensor = ar.tensor(X, "npu:1")
    assert tensor.__dlpack_device__() == (12, 1)
    assert_same(np.from_dlpack(tensor, device="cpu"), X)
    with pytest.raises((RuntimeError, BufferError), match="device"):
        np.from_dlpack(tensor)


@pytest.mark.parametrize(("heads", "size"), [(2, 896), (1000, 2)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rope_that_the_fused_operator_refuses_is_decomposed(
    device, rng, heads, size, interleaved
):
    def rope(x, table):
        return ops.rope(x, x, table, -table, interleaved=interleaved)[0]

    arrays = [random_array(rng, (3, width), "float16") for width in (heads * size, size)]
    assert_close(evaluate(device, rope, *arrays), evaluate("cpu", rope, *arrays))


def test_attention_over_more_than_it_gathers_at_once(device, rng):
    query, cache = (
        random_array(rng, (5, 1, 512), "float32"),
        random_array(rng, (2, 16, 1, 512), "float32"),
    )
    arrays = [query, cache, cache, np.zeros((5, 1024), "int32"), np.arange(1, 6, dtype="int32")]
    plan = ar.Runner(graph_of(ops.paged_attention, *arrays), device).setup()
    assert sum(task.info.startswith("Softmax") for task in plan.tasks) == 3
    assert_close(*(evaluate(on, ops.paged_attention, *arrays) for on in (device, "cpu")), scale=10)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (ops.tanh, "float64", "ElewiseOperation.*aclnnTanh does not take float64"),
        (lambda x: x @ x.T, "int32", "LinearOperation.*aclnnMatmul does not take int32"),
    ],
)
def test_what_aclnn_cannot_do_is_refused_by_name_at_setup(device, function, dtype, message):
    with pytest.raises(ar.UnsupportedError, match=message):
        ar.Runner(graph_of(function, X.astype(dtype)), device).setup()


def test_use_after_fork_raises(device):
    output = run_python("""
        import os, ascend_runner as ar
        g = ar.Graph("G")
        g.output("y", -g.input("x", 1, "int32"))
        runner, x = ar.Runner(g, "npu:0"), ar.tensor([1], "npu:0")
        runner(x=[1])
        if os.fork() == 0:
            for use in (lambda: runner(x=[1]), x.numpy, lambda: ar.Runner(g, "npu:1")):
                try:
                    use()
                except ar.Error as error:
                    print("after a fork" in str(error), flush=True)
            raise SystemExit
        assert os.wait()[1] == 0
        print(runner(x=[1])["y"])
    """)
    assert output.split() == ["True", "True", "True", "[-1]"]


def test_an_expected_refusal_fetches_no_message(device):
    simulator.set("single_use")
    x, before = np.ones(3, "float32"), simulator.calls()
    runner = ar.Runner(graph_of(lambda x: -x + x, x), device)
    # A new thread has no context.
    with ThreadPoolExecutor(1) as thread:
        for _ in range(3):
            assert_same(thread.submit(runner, x0=x).result()["y0"], x * 0)
    made = simulator.calls() - before
    assert made["aclSetAclOpExecutorRepeatable"] > 0 == made["aclGetRecentErrMsg"]
    simulator.fail_call("aclrtMemcpy")
    with pytest.raises(ar.Error, match="an injected failure"):
        ar.tensor(x, device)
    assert (simulator.calls() - before)["aclGetRecentErrMsg"] == 1


def test_short_lived_runners_share_the_events_of_a_dump_that_lags(device, tmp_path):
    code = """
        import os, sys, ascend_runner as ar, numpy as np
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        g = ar.Graph()
        x = g.input("x", 4, "float32")
        for _ in range(50):
            x = ar.ops.tanh(x)
        g.output("y", x)
        with ar.dump(sys.argv[1]):
            # The writers now run only when this thread waits.
            for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
                os.setpriority(os.PRIO_PROCESS, thread, 19)
            for _ in range(30):
                ar.Runner(g, "npu:0")(x=np.ones(4, "float32"))
    """
    run_python(code, tmp_path)
    assert len(list(tmp_path.rglob("*_ElewiseOperation"))) == 30 * 50
