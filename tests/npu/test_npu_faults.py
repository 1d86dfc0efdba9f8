"""Failed calls and faulting kernels, injected by the simulator."""

import contextlib
import gc
import itertools
import shutil
import threading

import ascend_runner as ar
import numpy as np
import pytest
import simulator
from ascend_runner import ops
from helpers import assert_close, run_python

pytestmark = [pytest.mark.interleaved, pytest.mark.npu_only]

X = np.linspace(-1, 1, 24, dtype="float32").reshape(4, 6)


def chain(streams=1):
    """Fifty nodes of one kernel each. Every fourth is a matrix product, of two device tasks."""
    g = ar.Graph("Chain")
    y, identity = (
        g.input("x", X.shape, "float32"),
        g.constant("identity", np.eye(6, dtype="float32")),
    )
    for index in range(50):
        with g.stream(index % streams):
            y = y @ identity if index % 4 == 3 else -y
    g.output("y", y)
    return g


def test_a_failed_first_phase_has_the_code_the_message_and_the_node(device):
    runner = ar.Runner(chain(), device)
    simulator.fail_call("aclnnMatmulGetWorkspaceSize", code=561002)
    with pytest.raises(ar.Error) as caught:
        runner.setup()
    node = runner.nodes[3]
    for fact in (node.name, node.source, "float32[4, 6]", "561002 (tiling failed)", "[simulated]"):
        assert fact in str(caught.value)


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("task", [0, 3, 44])
def test_a_late_fault_names_its_node_and_the_first_is_kept(device, streams, task):
    runner = ar.Runner(chain(streams), device, capture=False)
    runner(x=X)
    simulator.fault_kernel(task, 507018)
    simulator.fault_kernel(47, 507015)
    before = simulator.calls()
    run = runner.setup().submit(x=X)
    with pytest.raises(ar.Error) as caught:
        run.wait()
    node, message = runner.nodes[task], str(caught.value)
    assert message.startswith(f"{node.name} ({node.path}, {node.source}): ")
    for fact in ("DT_FLOAT ND[4, 6]", "kernel failed with 507018 (AI CPU fault)", "[simulated]"):
        assert fact in message
    assert (simulator.calls() - before)["aclrtSynchronizeStream"] <= 2 * streams
    assert_close(runner(x=X)["y"], X)


def test_a_fault_in_a_replay_names_its_node(device):
    runner = ar.Runner(chain(), device)
    binding = runner.setup().bind(x=X)
    for _ in range(3):
        binding.execute()
    simulator.fault_kernel(3)
    with pytest.raises(ar.Error, match=rf"^{runner.nodes[3].name} .*507015.*507011"):
        binding.execute()
    assert_close(binding.execute()["y"], X)


def test_a_replay_whose_ids_are_ambiguous_blames_nobody(device):
    binding = ar.Runner(chain(3), device).setup().bind(x=X)
    for _ in range(3):
        binding.execute()
    simulator.fault_kernel(20)
    with pytest.raises(ar.Error, match=r"507011.*no node could be named; capture=False"):
        binding.execute()


def test_no_run_that_was_queued_with_a_fault_passes(device):
    runner = ar.Runner(chain(), device, capture=False)
    simulator.set("paused")
    simulator.fault_kernel(50 + 7)
    runs = [runner.setup().submit(x=X) for _ in range(3)]
    simulator.set("paused", 0)
    for run in runs[1:]:
        with pytest.raises(ar.Error, match=f"{runner.nodes[7].name} "):
            run.wait()


def test_the_debug_switch_stops_at_a_fault(device):
    runner = ar.Runner(chain(2), device, sync_each_node=True)
    simulator.fault_kernel(2)
    before = simulator.calls()
    with pytest.raises(ar.Error, match=f"^{runner.nodes[2].name} "):
        runner.setup().submit(x=X)
    assert (simulator.calls() - before)["aclnnNeg"] == 3


def test_a_faulting_node_has_no_outputs_in_a_dump(device, tmp_path):
    runner = ar.Runner(chain(), device)
    simulator.fault_kernel(3)
    with pytest.raises(ar.Error, match="507015"), ar.dump(tmp_path):
        runner(x=X)
    outputs = sorted(path.parents[1].name for path in tmp_path.rglob("outtensor*"))
    assert outputs == [f"{index}_ElewiseOperation" for index in range(3)]
    assert len(list(tmp_path.rglob("3_LinearOperation/before/*.bin"))) == 2


def whole_life(folder):
    """Uses every AscendCL function that a runner does, on a device that nothing else has open."""
    g = ar.Graph("G")
    x = g.input("x", X.shape, "float32")
    with g.stream(1):
        side = x[g.input("index", 1, "int32")]
    g.output("y", (side + x).sum(0))
    runner = ar.Runner(g, "npu:1")
    plan, kept = runner.setup(), ar.tensor(X, "npu:1")
    binding = plan.bind(x=X, index=[1])
    results = [plan.execute(x=kept, index=[1])["y"].numpy()]
    results += [binding.execute()["y"] for _ in range(3)]
    with ar.dump(folder):
        results.append(binding.execute()["y"])
    del runner, plan, binding
    ar.empty(1, "int8", kept.device)  # This reports a failure to release what was just dropped.
    return results


# A refusal is an answer to the first. The second also puts back another library's context, which
# may be gone. The others come only as the device is closed, when there is nobody left to tell.
NOT_FAILURES = {"aclSetAclOpExecutorRepeatable", "aclrtSetCurrentContext"}
AT_CLOSING = {
    "aclrtGetCurrentContext", "aclrtDestroyContext", "aclrtDestroyStream", "aclrtDestroyEvent",
    "aclrtFree", "aclrtFreeHost",
}  # fmt: skip


def test_a_failure_of_each_call_in_turn_is_an_error_and_leaks_nothing(device, tmp_path):
    gc.collect()
    before, unreported = simulator.live(), []
    for skip in itertools.count():
        simulator.fail_call(skip=skip)
        try:
            results, error = whole_life(tmp_path / "dump"), None
        except ar.Error as raised:
            results, error = [], str(raised)
        call = simulator.failed_call()
        simulator.reset()
        ar._native.drain()
        shutil.rmtree(tmp_path / "dump", ignore_errors=True)
        if simulator.live() != before:
            gc.collect()  # A traceback holds the frame that holds the runner.
        assert (simulator.live(), simulator.take_violations()) == (before, []), (skip, call)
        for result in results:
            assert_close(result, (X[1] + X).sum(0))
        if not call:
            break
        if error:
            assert f"{call} failed" in error
            assert "an injected failure" in error
        elif call not in NOT_FAILURES:
            unreported.append((skip, call))
    assert {call for _, call in unreported} <= AT_CLOSING
    assert unreported[0][0] > skip - 120
    # Two threads make the calls, so counting them can step over one.
    for call in (
        "aclmdlRICaptureEnd",
        "aclmdlRIDestroy",
        "aclrtSynchronizeEvent",
        "aclSetTensorAddr",
    ):
        simulator.fail_call(call)
        with pytest.raises(ar.Error, match=f"{call} failed"):
            whole_life(tmp_path / call)
        simulator.reset()


def test_handles_balance_over_a_hundred_thousand_launches(device):
    gc.collect()
    before, calls = simulator.live(), simulator.calls()
    runner, failures = ar.Runner(chain(2), "npu:1", capture=False, reuse_executors=False), 0
    simulator.set("idle")
    while (simulator.calls() - calls)["aclnnNeg"] < 34_000:  # For each of the three seeds.
        for turn in range(50):
            if turn % 10 == 0:
                simulator.fail_call("aclnnNeg", skip=turn // 2)
            try:
                runner(x=X)
            except ar.Error:
                failures += 1
    assert failures > 0
    assert not {"descriptors", "executors"} & {
        k for k, n in simulator.live().items() if n != before.get(k)
    }
    del runner
    assert simulator.live() == before


def test_a_bad_index_leaves_the_other_rows_alone(device):
    g = ar.Graph("G")
    rows = g.variable("rows", np.arange(4, dtype="float32"))
    ops.index_copy(rows, g.input("at", "n", "int32"), g.input("new", "n", "float32"))
    runner = ar.Runner(g, device)
    for at in ([9], [9, -9], [9, 1]):
        with pytest.raises(ar.Error, match="index 9"):
            runner(at=at, new=[7] * len(at))
    assert runner.variables["rows"].numpy()[[0, 2, 3]].tolist() == [0, 2, 3]


def warm_binding(function, device, **options):
    g = ar.Graph("Four")
    y = g.input("x", X.shape, "float32")
    for _ in range(4):
        y = function(y)
    g.output("y", y)
    binding = ar.Runner(g, device, **options).setup().bind(x=ar.tensor(X, device))
    for _ in range(3):
        binding.execute()
    return binding


def test_a_fault_among_two_replays_blames_no_innocent_node(device):
    bindings = [warm_binding(function, device) for function in (ops.negative, ops.absolute)]
    simulator.set("paused")
    simulator.fault_kernel(4 + 2)
    runs = [binding.submit() for binding in bindings]
    simulator.set("paused", 0)
    with pytest.raises(ar.Error) as caught:
        runs[1].wait()
    assert "Neg" not in str(caught.value)


def test_a_neighbour_that_synchronises_cannot_swallow_a_fault(device):
    faulty = warm_binding(ops.negative, device)
    neighbour = warm_binding(ops.absolute, device, sync_each_node=True)
    simulator.set("idle:aclnnAbs")
    stop = threading.Event()

    def step():
        while not stop.is_set():
            with contextlib.suppress(ar.Error):
                neighbour.execute()

    thread = threading.Thread(target=step)
    thread.start()
    try:
        for _ in range(300):
            simulator.fault_kernel(3)
            with pytest.raises(ar.Error):
                faulty.execute()
    finally:
        stop.set()
        thread.join()


def test_a_capture_that_cannot_be_ended_gives_way_to_plain_launches(device):
    simulator.set("aclmdlRICaptureEnd", 507903)
    assert_close(warm_binding(ops.negative, device).execute()["y"].numpy(), X)


def test_memory_is_kept_when_a_stream_cannot_be_waited_for():
    code = """
        import gc, os, sys, numpy as np, ascend_runner as ar
        sys.path[:0] = (sys.argv[1] + folder for folder in ("/support", "/npu"))
        import simulator
        from test_npu_faults import warm_binding
        binding = warm_binding(abs, "npu:0", capture=False)
        simulator.set("paused")
        simulator.set("aclrtSynchronizeStream", 507046)
        try:
            binding.execute()
        except ar.Error:
            del binding
        gc.collect()
        simulator.reset()
        warm_binding(abs, "npu:0")
        print(simulator.take_violations(), flush=True)
    """
    assert run_python(code, simulator.ROOT.parents[1] / "tests") == "[]\n"


@pytest.mark.parametrize("block", ["dump", "dump_faults", "watch_overflow", "flight_recorder"])
@pytest.mark.parametrize("call", ["aclrtSynchronizeStream", "aclrtSynchronizeEvent"])
def test_a_device_that_stays_faulted_does_not_hang_a_dump(tmp_path, block, call):
    code = f"""
        import signal, sys, ascend_runner as ar
        sys.path[:0] = (sys.argv[1] + folder for folder in ("/support", "/npu"))
        import simulator
        from test_npu_faults import X, chain
        runner = ar.Runner(chain(), "npu:0")
        simulator.set("aclrtSynchronizeStream", 507046)
        simulator.set({call!r}, 507046)
        signal.alarm(20)
        try:
            with ar.{block}(sys.argv[2]):
                runner(x=X)
        except ar.Error as error:
            print(error)
    """
    assert "507046" in run_python(code, simulator.ROOT.parents[1] / "tests", tmp_path)
