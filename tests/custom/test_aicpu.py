import struct

import ascend_runner as ar
import numpy as np
import pytest
import simulator
from custom_kernels import expected_rows, positives
from helpers import assert_same, graph_of, index_of, run_python, steps_of

pytestmark = pytest.mark.interleaved

X = np.int32([3, -1, 0, 7, 2, -5])
END = -(2**63)


@pytest.fixture(params=["library", "descriptor"])
def form(request, device):
    if request.param == "descriptor" and device != "cpu":
        pytest.skip("AscendCL cannot launch the descriptor form, and it is refused by name")
    return request.param


def echo(library, entry, device, **options):
    """What the kernel was given, the inputs' addresses, and the ext-info's records."""
    infer = lambda inputs: ar.TensorSpec(1024, "uint8")  # noqa: E731
    kernel = ar.AICpuKernel(
        library,
        entry,
        inputs=["a", "b"],
        infer=infer,
        name="Echo",
        private_data=b"hello",
        **options,
    )
    a, b = ar.tensor(np.ones((2, 3), "float16"), device), ar.tensor(np.ones([1] * 8, int), device)
    seen = kernel(a, b)
    return seen.numpy().tobytes(), [a.address, b.address, seen.address]


def check_ext_info(blob):
    records = {}
    while blob:
        kind, length = struct.unpack_from("<iI", blob)
        assert len(blob) >= 8 + length
        records[kind], blob = blob[8 : 8 + length], blob[8 + length :]
    session, kernel_id, flag = struct.unpack("<QQB", records.pop(5))
    assert (session, flag) == (2**64 - 1, 0)
    shape = struct.Struct("<i8q").pack
    assert records == {
        0: struct.pack("<i", 1),
        1: shape(1, 2, 3, END, 0, 0, 0, 0, 0) + shape(9, *[1] * 8),
        2: shape(4, 1024, END, 0, 0, 0, 0, 0, 0),
        3: struct.pack("<i", 3),
        4: b"Echo",
        6: struct.pack("<Q", 1),
        7: struct.pack("<i", 0),
    }
    return kernel_id


def test_the_head_is_packed_as_ge_packs_it(library, device):
    seen, addresses = echo(library, "echo_head", device)
    length, count, ext_length, _, *slots, private = struct.unpack_from("<IIIQ3Q5s", seen)
    assert (length, count, private) == (20 + 24 + 5, 3, b"hello")
    # The simulator marks its addresses, and takes the mark off for a kernel.
    assert slots == [address & ~(1 << 60) for address in addresses]
    check_ext_info(seen[256 : 256 + ext_length])


def test_the_descriptor_is_laid_out_as_ge_lays_it_out(library):
    seen, addresses = echo(library, "echo_descriptor", "cpu", form="descriptor")
    framework, operation, session, step, kernel_id, *rest = struct.unpack_from("<II13Q", seen)
    assert (framework, operation, session, step) == (0, 1, 2**64 - 1, 0)
    assert rest[:6] == [5, 0, 0, 0, 0, 0]
    assert struct.unpack_from("<3Q5s", seen, 112) == (*addresses, b"hello")
    assert check_ext_info(seen[256 : 256 + rest[8]]) == kernel_id


def test_the_npu_refuses_the_descriptor_form_by_name(library):
    with pytest.raises(ar.UnsupportedError, match=r"PositivesOperation.*descriptor form"):
        positives(library, True, "descriptor")(X, device="npu:0")


def test_known_shapes_need_no_synchronisation(library, device, form):
    kernel = ar.AICpuKernel(library, f"negate_{form}", inputs=["x"], form=form)
    plan = ar.Runner(graph_of(lambda x: kernel(kernel(x) * 2), X), device).setup()
    assert plan.host_syncs == []
    binding = plan.bind(x0=X)
    for _ in range(3):
        assert_same(binding.execute()["y0"], X * 2)
    assert_same(kernel(X[:0], device=device), X[:0])


@pytest.mark.parametrize("bounded", [True, False])
def test_the_kernel_decides_its_outputs_shapes(library, device, form, bounded):
    kernel, g = positives(library, bounded, form), ar.Graph()
    x = g.input("x", "n", "int32")
    with g.stream(1):
        rows, total = kernel(x * 2)
    assert (rows.shape, total.shape) == ((None, 2), ())
    g.output("again", kernel(rows[:, 0])[0])
    g.output("sum", rows.sum() + total)
    runner = ar.Runner(g, device)
    for x in X, -np.abs(X), X[:0], np.abs(X) + 1, X:
        alone, count = kernel(x, device=device)
        assert_same(alone, expected_rows(x))
        assert_same(count, (x > 0).sum())
        results, rows = runner(x=x), expected_rows(x * 2)
        assert_same(results["again"], expected_rows(rows[:, 0]))
        assert results["sum"] == rows.sum() + len(rows)


@pytest.mark.parametrize("bounded", [True, False])
def test_queued_runs_keep_their_own_results(library, device, bounded):
    plan = ar.Runner(graph_of(positives(library, bounded), X), device).setup()
    runs = [plan.submit(x0=X + n) for n in range(-7, 7)]
    for n, run in zip(range(-7, 7), runs, strict=True):
        assert_same(run.wait()["y0"], expected_rows(X + n))


@pytest.mark.parametrize("bounded", [True, False])
def test_it_is_one_operator_in_plans_dumps_and_profiles(library, device, bounded, tmp_path):
    runner = ar.Runner(graph_of(positives(library, bounded), X), device)
    ((node,), plan) = runner.nodes, runner.setup()
    info = "Positives IN[DT_INT32 ND[6]] OUT[DT_INT32 ND[-1, 2],DT_INT64 ND[]]"
    assert [task.info for task in plan.tasks] == [info]
    assert "decides the shapes of its results" in plan.host_syncs[-1]
    with ar.dump(tmp_path), ar.profile() as profile:
        runner(x0=X)
    (step,) = steps_of(tmp_path)
    rows = [row for row in index_of(step) if row["Op Type"] == "PositivesOperation"]
    assert [(row["Index"], row["Shape"]) for row in rows] == [
        ("0_x", "6"),
        ("0_rows", "3x2"),
        ("1_total", ""),
    ]
    assert_same(ar.load(step / node.path / "after/outtensor0_rows.bin").array, expected_rows(X))
    kinds = ["CPU", "CPU"] if device == "cpu" else ["AI_CPU", "MEMCPY"]
    assert [(r.name, r.task_type) for r in profile.tasks] == [(node.name, k) for k in kinds]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, r"output 0 the shape \[5\], expected \[at most 4\]"),
        (2, r"the shape \[-1\]"),
        (3, r"the shape \[4, 1\]"),
        # Defect 17.
        (4, "record 2 claims 2147483648 bytes"),
        (5, "has overwritten"),
        (6, "returned 9"),
        (10, "a shape of 16 bytes, expected 8"),
        # Defect 16: the size that is copied is the result's own.
        (11, r"8 bytes of data, but a int32\[3\] has 12"),
        (12, "memory"),
    ],
)
def test_a_kernel_that_misreports_fails_the_run(library, device, fault, message):
    spec = ar.TensorSpec([ar.AtMost(4) if fault < 10 else None], "int32")
    kernel = ar.AICpuKernel(library, "misreport", inputs=["x"], infer=lambda inputs: spec)
    with pytest.raises(ar.Error, match=f"misreportOperation.*{message}"):
        kernel(np.int32([fault]), device=device)
    assert kernel(np.int32([0 if fault < 10 else 14]), device=device).shape in [(4,), (3,)]


def test_the_kernels_allocations_are_released_even_when_they_are_refused(library, device):
    code = """
        import resource, sys, numpy as np, ascend_runner as ar
        infer = lambda inputs: ar.TensorSpec([None], "int32")
        kernel = ar.AICpuKernel(sys.argv[1], "misreport", inputs=["x"], infer=infer)
        for n in range(320):
            try:
                kernel(np.int32([13]), device=sys.argv[2])
            except ar.Error as error:
                assert "a shape of 3 bytes" in str(error)
            if n in (19, 319):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    early, late = map(int, run_python(code, library, device).split())
    assert late - early < 50 << 10


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((True, "int32"), (True, "float32")),
        ((True, "int32"), (False, "int32")),
        ((False, "int64"), (True, "int64")),
    ],
)
def test_what_the_kernel_decides_is_fixed_with_the_graph(library, before, after):
    def infer(inputs, kind):
        return ar.TensorSpec([ar.AtMost(6) if kind[0] else 6], kind[1])

    kernel, g = ar.AICpuKernel(library, "negate_library", inputs=["x"], infer=infer), ar.Graph()
    y = kernel(g.input("x", 6, "int32"), kind=before)
    g.output("y", y)
    with pytest.raises(ar.Error, match="when the graph was built, but infer now"):
        ar.Runner(g).set_params(y, kind=after)


def test_private_data_has_a_limit_and_attributes_need_a_reader(library, device):
    def kernel(private):
        return ar.AICpuKernel(library, "negate_library", inputs=["x"], private_data=private)

    assert_same(kernel(bytes(65_472 - 36))(X, device=device), -X)
    with pytest.raises(ar.Error, match="65473 bytes, but the limit is 65472"):
        kernel(bytes(65_473 - 36))(X, device=device)
    with pytest.raises(ar.Error, match="nothing reads its attributes"):
        kernel(None)(X, device=device, axis=1)


@pytest.mark.parametrize("bounded", [True, False])
def test_any_call_may_fail_without_harm(library, bounded):
    runner = ar.Runner(graph_of(positives(library, bounded), X), "npu:0")
    for skip in range(400):
        simulator.fail_call(skip=skip)
        try:
            result = runner(x0=X)["y0"]
        except ar.Error as error:
            result = str(error)
        was_hit = simulator.failed_call()
        simulator.reset()
        if isinstance(result, str):
            assert "507000" in result
        else:
            assert_same(result, expected_rows(X))
        if not was_hit:
            break
    assert 20 < skip < 399
