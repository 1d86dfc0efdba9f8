import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import assert_same, run_python, slow_graph, softmax
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.interleaved

WIDTH = 8

# Each keeps its values small and its shape (n, WIDTH), whatever it is fed.
STEPS = [
    lambda xp, a, b: xp.tanh(a + b),
    lambda xp, a, b: xp.sin(a * b - a),
    lambda xp, a, b: xp.tanh((a @ b.T) @ b / 16),
    lambda xp, a, b: (ops.softmax if xp is ops else softmax)(a - b, 0),
    lambda xp, a, b: xp.cos(a.sum(0, keepdims=True) / 8 + b.max(1, keepdims=True)),
    lambda xp, a, b: xp.concatenate([a, b], 1).reshape(-1, 2, WIDTH).mean(1),
    lambda xp, a, b: xp.maximum(a[::-1], b),
    lambda xp, a, b: a.reshape(-1).reshape(-1, WIDTH),
]
READ_STATE, WRITE_STATE = len(STEPS), len(STEPS) + 1


@st.composite
def programs(draw):
    stream = st.integers(0, draw(st.integers(1, 4)) - 1)
    earlier = st.integers(1, 6)
    step = st.tuples(st.integers(0, WRITE_STATE), earlier, earlier, stream)
    return draw(st.lists(step, min_size=3, max_size=25))


def interpret(program, xp, x, state, on_stream, assign):
    values = [x]
    for kind, left, right, stream in program:
        a, b = (values[-min(back, len(values))] for back in (left, right))
        with on_stream(stream):
            if kind == WRITE_STATE:
                assign(state, a.sum(0) / 8)
            else:
                values.append(xp.sin(a + state) if kind == READ_STATE else STEPS[kind](xp, a, b))
    return [*values[-3:], state]


def build(program):
    g = ar.Graph("Random")
    x, state = g.input("x", ("n", WIDTH), "float32"), g.variable("state", np.ones(WIDTH, "float32"))
    for index, value in enumerate(interpret(program, ops, x, state, g.stream, ops.assign)):
        g.output(f"y{index}", value)
    return g


@settings(max_examples=1000)
@given(programs(), st.integers(0, 20))
def test_random_graphs_equal_numpy_with_and_without_reuse(device, program, rows):
    g, state = build(program), np.ones(WIDTH)
    reusing, separate = (ar.Runner(g, device, reuse_memory=on) for on in (True, False))
    for seed in range(2):
        x = np.random.default_rng(seed).uniform(-1, 1, (rows, WIDTH)).astype("float32")
        ignore_stream = lambda _: np.errstate()  # noqa: E731
        expected = interpret(program, np, x.astype("float64"), state, ignore_stream, np.copyto)
        outputs = zip(reusing(x=x).values(), separate(x=x).values(), expected, strict=True)
        for actual, without_reuse, reference in outputs:
            np.testing.assert_allclose(actual, reference, atol=1e-4)
            assert actual.tobytes() == without_reuse.tobytes()

    plan = reusing.setup(x=x)
    plan.verify()
    assert plan.lower_bound <= plan.intermediate_size <= separate.setup(x=x).intermediate_size
    for wait in plan.waits:
        with pytest.raises(ar.Error, match="nothing orders them"):
            plan.verify(without_wait=wait)


def test_a_rewrite_waits_for_a_reader_on_another_stream(device):
    g = ar.Graph("G")
    state = g.variable("state", np.ones((256, 256), "float32"))
    with g.stream(1):
        g.output("square", state @ state)
    ops.assign(state, g.input("x", (256, 256), "float32"))
    runner = ar.Runner(g, device)
    plan, (reader, writer) = runner.setup(), runner.nodes
    assert (plan.execute(x=np.zeros((256, 256), "float32"))["square"] == 256).all()
    message = f"{reader.name} .* and {writer.name} .* overlap in bytes 0..262144 of the variable"
    with pytest.raises(ar.Error, match=message):
        plan.verify(without_wait=plan.waits[0])


def test_a_wait_that_others_imply_is_left_out(device):
    g = ar.Graph("G")
    a = -g.input("x", 4, "float32")
    with g.stream(1):
        b = -a
    with g.stream(2):
        g.output("y", (a + b) * a)
    assert ar.Runner(g, device).setup().waits == [(1, 0), (2, 1)]


def failing_graph():
    g = ar.Graph("Failing")
    x, index = g.input("x", 4, "float32"), g.input("index", (), "int64")
    with g.stream(1):
        picked = x[index]
    with g.stream(2):
        later = (x * picked)[index * 2]
    g.output("y", later + picked)
    return g


def test_the_first_error_wakes_every_waiter_and_the_runner_recovers(device):
    runner = ar.Runner(failing_graph(), device)
    run = runner.setup().submit(x=[1, 2, 3, 4], index=7)
    for _ in range(2):
        with pytest.raises(ar.Error, match=f"{runner.nodes[0].name}.*{__file__}.*index 7"):
            run.wait()
    assert runner(x=[1, 2, 3, 4], index=1)["y"] == 8


def test_the_outputs_of_a_failed_run_are_never_read_as_results(device):
    failed = ar.Runner(failing_graph(), device).setup().submit(x=[1, 2, 3, 4], index=7)
    g = ar.Graph("Next")
    g.output("z", -g.input("y", (), "float32"))
    following, y = ar.Runner(g, device), failed.outputs["y"]
    for read in (y.numpy, lambda: following(y=y)):
        with pytest.raises(ar.Error, match=r"earlier run, which failed.*index 7"):
            read()
    y.copy_from(3.0)
    assert following(y=y)["z"].numpy() == -3


def test_the_debug_switch_raises_at_the_failing_node_even_from_submit(device):
    runner = ar.Runner(failing_graph(), device, sync_each_node=True)
    assert runner.setup().submit(x=[1, 2, 3, 4], index=1).done
    with pytest.raises(ar.Error, match=f"{runner.nodes[3].name}.*index 4"):
        runner.setup().submit(x=[1, 2, 3, 4], index=2)


@pytest.fixture
def ones():
    return np.ones((256, 256), "float32")


def test_an_array_may_change_as_soon_as_submit_returns(device, ones):
    plan, source = ar.Runner(slow_graph(), device).setup(), ones.copy()
    plan.submit(x=ones)
    run = plan.submit(x=source)
    source[:] = 0
    assert_same(run.wait()["y"], ones)


def test_runs_and_copies_that_share_a_tensor_are_ordered(device, ones):
    g = ar.Graph("Negate")
    with g.stream(3):
        g.output("y", -g.input("x", (256, 256), "float32"))
    slow, negate = ar.Runner(slow_graph(), device).setup(), ar.Runner(g, device).setup()
    shared = ar.tensor(ones, device)

    slow.submit(x=ones)
    reads = slow.submit(x=shared)
    negate.submit(x=2 * ones, outputs={"y": shared})
    reads_result = negate.submit(x=reads.outputs["y"])
    reads_again = slow.submit(x=shared)
    shared.copy_from(5 * ones)

    assert_same(reads_result.outputs["y"].numpy(), -ones)
    assert_same(reads_again.outputs["y"].numpy(), -2 * ones)
    assert_same(shared.numpy(), 5 * ones)


def test_two_imports_of_one_array_are_ordered_too(ones):
    g = ar.Graph("Negate")
    g.output("y", -g.input("x", (256, 256), "float32"))
    memory = np.zeros_like(ones)
    ar.Runner(slow_graph()).setup().submit(x=ones, outputs={"y": ar.from_dlpack(memory)})
    assert_same(ar.Runner(g)(x=ar.from_dlpack(memory))["y"].numpy(), -ones)


def test_exit_with_runs_in_flight_is_clean(device):
    code = """
        import sys, numpy as np, ascend_runner as ar
        g = ar.Graph("G")
        x = g.input("x", (300, 300), "float32")
        g.output("y", x @ x @ x)
        plan = ar.Runner(g, sys.argv[1]).setup()
        runs = [plan.submit(x=np.eye(300, dtype="float32")) for _ in range(30)]
    """
    assert run_python(code, device) == ""


def test_an_array_that_a_run_writes_is_read_after_it(ones):
    plan = ar.Runner(slow_graph()).setup()
    for read in (
        lambda a: ar.tensor(a).numpy(),
        lambda a: ar.tensor(a.T).numpy(),
        lambda a: plan.submit(x=a).wait()["y"],
    ):
        memory = np.zeros_like(ones)
        plan.submit(x=ones, outputs={"y": memory})
        assert_same(read(memory), ones)


def test_queued_runs_share_one_workspace():
    code = """
        import re, ascend_runner as ar
        g = ar.Graph("G")
        g.output("y", ar.ops.broadcast_to(g.input("x", (), "int64"), 8 << 20)[:1])
        plan = ar.Runner(g).setup()
        status = lambda: open("/proc/self/status").read()
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", status())[1]) << 10
        before = peak()
        runs = [plan.submit(x=number) for number in range(100)]
        assert runs[30].wait()["y"] == 30
        print((peak() - before) / plan.workspace_size)
    """
    assert 0.5 < float(run_python(code)) < 2
