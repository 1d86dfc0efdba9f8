import gc
import re
import struct
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ascend_runner as ar
import numpy as np
import pytest
import simulator
from custom_kernels import FIELDS, scaling
from helpers import assert_same, blocked, compile_c, graph_of, index_of, random_array, steps_of

pytestmark = pytest.mark.interleaved

X = np.arange(1, 11, dtype="float32")


def affine(library):
    def tiling(inputs, outputs):
        return ar.Tiling(2, (outputs[0].size, 0), key=0 if inputs[2] is None else 7)

    ports = ["x", ar.Port("w", value=X), ar.Port("bias", optional=True)]
    return ar.TiledKernel(library, "affine", tiling, inputs=ports, tiling_dtype=FIELDS)


def plan_of(kernel, device, *arrays):
    return ar.Runner(graph_of(kernel, *arrays), device).setup()


@pytest.mark.parametrize("name", ["python_operator", "tiled_kernel", "aicpu_kernel"])
def test_the_examples_run_from_any_folder(name, device, tmp_path):
    script = Path(__file__).parents[2] / f"examples/{name}.py"
    output = subprocess.check_output([sys.executable, script, device], cwd=tmp_path, text=True)
    assert f"matches NumPy on {device}" in output


@pytest.mark.parametrize("shape", [(), (1,), (7, 5), (0, 3), (300, 1000)])
def test_a_kernel_is_called_like_a_function(library, device, rng, shape):
    kernel, x = scaling(library), random_array(rng, shape, "float32")
    assert_same(kernel(x, device=device), x * 2)
    assert_same(kernel(x.T, device=device, factor=0.5), x.T / 2)
    out = ar.empty(shape, "float32", device)
    assert kernel(ar.tensor(x, device), out=out) is out
    assert_same(out.numpy(), x * 2)


def test_kernels_on_several_streams_are_ordered_and_replayed(library, device):
    kernel, g = scaling(library), ar.Graph()
    x = g.input("x", "n", "float32")
    with g.stream(2):
        side = kernel(x + 1, factor=3)
    g.output("y", kernel(side) - kernel(x))
    runner = ar.Runner(g, device)
    binding = runner.setup(x=X).bind(x=X)
    for _ in range(4):
        assert_same(binding.execute()["y"], (X + 1) * 6 - X * 2)
    runner.set_params(side, factor=5)
    assert_same(runner(x=X[:3])["y"], (X[:3] + 1) * 10 - X[:3] * 2)


def test_the_key_selects_the_variant_and_constants_are_left_out(library, device):
    kernel = affine(library)
    assert_same(kernel(X, device=device), X * X)
    assert_same(kernel(X, -X, device=device), X * X - X)
    plan = plan_of(lambda x: kernel(kernel(x), x), device, X)
    assert [name for name, _, _ in plan.regions].count("literal") == 1


def test_a_binary_that_knows_its_variants_by_key_alone(library):
    simulator.set("aclrtBinaryGetFunction", 107000)
    assert_same(affine(library)(X, X, device="npu:0"), X * X + X)
    wrong = scaling(library, lambda i, o: ar.Tiling(1, (1, 1), key=7), entry="other")
    with pytest.raises(ar.Error, match="has no kernel other_7"):
        wrong(X, device="npu:0")


def described(library):
    ports = ["a", ar.Port("b", value=np.int64([20])), ar.Port("c", optional=True), "d"]
    return ar.TiledKernel(
        library,
        "describe_table",
        lambda inputs, outputs: ar.Tiling(1, struct.pack("<If", 77, 0), workspaces=[100, 0, 7]),
        inputs=ports,
        infer=lambda inputs: ar.TensorSpec(6, "int64"),
    )


def test_the_table_is_inputs_outputs_workspaces_then_tiling(library, device):
    seen = described(library)(np.int64([10]), None, np.int64([40]), device=device)
    # An empty workspace is null, and the next starts after 32 bytes of padding, on 64.
    assert seen.tolist() == [10, 20, 40, 0, 192, 77]


def test_info_joins_the_inputs_that_are_present(library, device):
    """Defect 18: GE drops a comma after an absent input."""
    ports = [ar.Port("absent", optional=True), "x", "b"]
    kernel = scaling(library, lambda inputs, outputs: ar.Tiling(1, (0, 0)), inputs=ports)
    plan = plan_of(lambda x, b: kernel(None, x, b), device, X.reshape(2, 5), np.int8(1))
    info = "Scale IN[DT_FLOAT ND[2, 5],DT_INT8 ND[]] OUT[DT_FLOAT ND[2, 5]]"
    assert plan.tasks[0].info == info


def test_a_plan_writes_its_arguments_and_tiling(library, device):
    one, kernel = np.int64([1]), described(library)
    plan = plan_of(lambda a, d: kernel(kernel(a, None, d)[:1], None, d), device, one, one)
    first, last = plan.tasks[0], plan.tasks[-1]
    assert (first.args_slice, first.block_dim, plan.tiling_size) == (slice(0, 64, 1), 1, 512)
    assert plan.args_size == last.args_slice.stop == 64 + 16 + 64
    assert [role for role, *_ in first.args] == ["input"] * 3 + ["output", "scratch", "tiling"]
    assert last.args[-1] == ("tiling", "tiling", 32, 8)

    tiling = bytearray(b"\xff" * 513)
    plan.write_tiling(tiling)
    assert tiling == (struct.pack("<If", 77, 0) + bytes(24)) * 2 + bytes(448) + b"\xff"

    a, d = ar.tensor(one, device), ar.tensor(one, device)
    logical, real = np.zeros((2, plan.args_size // 8), "uint64")
    plan.write_args(logical)
    starts = {name: start for name, start, _ in plan.regions}
    assert logical[[0, 2, 4]].tolist() == [
        starts[n] for n in ('input "x0"', 'input "x1"', "workspace")
    ]
    for _ in range(2):
        workspace = ar.empty(plan.workspace_size, "uint8", device)
        binding = plan.bind(x0=a, x1=d, workspace=workspace)
        binding.write_args(real)
        base = workspace.address
        assert real[[0, 2, 4, 5, 6]].tolist() == [a.address, d.address, base, 0, base + 192]
        assert [binding.resolve(int(address), 0) for address in logical] == real.tolist()

    # Defect 15: a failed range check is an error, and never a shorter table.
    assert binding.resolve(starts['input "x0"'] + 4, 4) == a.address + 4
    for address, size in (
        (starts['input "x0"'], 9),
        (starts['input "x0"'] + 9, 0),
        (0, 1),
        (1, 2**64 - 1),
    ):
        with pytest.raises(ar.Error, match=r"overrun their region|in no region|null address"):
            binding.resolve(address, size)
    for write in plan.write_args, plan.write_tiling, binding.write_args:
        with pytest.raises(ar.Error, match="given 100 bytes for the"):
            write(bytearray(100))
        with pytest.raises(ar.Error, match="read-only"):
            write(bytes(1000))
        with pytest.raises(ar.Error, match="array of objects"):
            write(np.zeros(1000, object))


def test_the_count_of_inputs_is_exact(library, device):
    """Defect 15: too few addresses would move an output into an input's slot."""
    kernel = described(library)
    for given, message in (
        ((X,), "input 'd' is missing"),
        ((X,) * 4, "given 4 inputs, expected at most 3"),
    ):
        with pytest.raises(ar.Error, match=message):
            kernel(*given, device=device)
    with pytest.raises(
        ar.Error, match=r"Scale \(.*test_tiled.py.*'x' is float64, expected float32"
    ):
        scaling(library)(np.ones(3), device=device)


def test_a_buffer_must_hold_all_its_data_and_needs_no_more(library, device):
    """Defect 12: GE passes one that is up to 31 bytes short, and warns of every exact one."""
    kernel, x = scaling(library), np.ones(16, "float32")
    assert_same(kernel(x, out=ar.empty(16, "float32", device), device=device).numpy(), x * 2)
    for short in ar.empty(9, "float32", device), np.empty(15, "float32"):
        with pytest.raises(ar.Error, match='output "y"'):
            kernel(x, out=short, device=None if device == "cpu" else device)
    plan = plan_of(lambda a: described(library)(a, None, a), device, np.int64([1]))
    with pytest.raises(ar.Error, match="given 511 bytes, expected 512"):
        plan.execute(x0=[1], workspace=ar.empty(511, "uint8", device))


def test_tiling_runs_once_for_each_shape_and_new_addresses_need_no_planning(library, device):
    seen = []

    def tiling(inputs, outputs):
        seen.append(inputs[0].shape)
        return ar.Tiling(2, (inputs[0].size, 2))

    kernel, g = scaling(library, tiling), ar.Graph()
    g.output("y", kernel(kernel(g.input("x", "n", "float32"))))
    runner = ar.Runner(g, device)
    plan = runner.setup(x=10)
    memory = [(ar.tensor(X + n, device), ar.empty(10, "float32", device)) for n in range(5)]
    spaces = [ar.empty(plan.workspace_size, "uint8", device) for _ in memory]
    gc.collect()  # Earlier tests' garbage makes calls when it is freed.
    before = simulator.calls()
    for n, ((x, y), workspace) in enumerate(zip(memory, spaces, strict=True)):
        plan.execute(x=x, outputs={"y": y}, workspace=workspace)
        assert_same(y.numpy(), (X + n) * 4)
    assert not any("Malloc" in name or "Binary" in name for name in simulator.calls() - before)
    runner(x=X[:4]), runner(x=X)
    assert (seen, runner.stats.cache_misses) == ([(10,), (4,)], 2)


def test_a_repeated_call_allocates_nothing(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benches")
    from kernel_launch import count_work

    assert count_work(1000) == {"tilings": 0, "allocations": 0}


def test_a_repeated_call_makes_the_same_checks(library, tmp_path):
    kernel, x = scaling(library), X.copy()
    for given in x, x, np.repeat(x, 2)[::2], x.astype(">f4"), list(x), np.ma.getdata(x):
        assert_same(kernel(given), X * 2)
    frozen = np.zeros(10, "float32")
    frozen.flags.writeable = False
    for out, message in (
        (x, "cannot share memory"),
        (frozen, "read-only"),
        (np.zeros(10), "float64"),
    ):
        with pytest.raises(ar.Error, match=message):
            kernel(x, out=out)
    with pytest.raises(ar.Error, match="masked"):
        kernel(np.ma.masked_array(x))
    with ar.dump(tmp_path) as dump, ar.profile() as profile:
        kernel(x)
    assert (dump.runs, [record.block_dim for record in profile.tasks]) == (1, [3])


def test_a_repeated_call_waits_for_a_run_that_writes_its_input(library):
    class Late(ar.Operator):
        def execute(self, inputs, outputs, workspace, tiling):
            time.sleep(0.1)
            outputs[0][...] = inputs[0]

    kernel, between = scaling(library), np.zeros(10, "float32")
    kernel(between)
    plan_of(Late(), "cpu", X).submit(x0=X, outputs={"y0": between})
    assert_same(kernel(between), X * 2)


def test_threads_share_a_kernel_and_its_workspace(library):
    kernel = described(library)

    def call(n):
        return [kernel(np.int64([n]), None, np.int64([i]))[[0, 2]].tolist() for i in range(200)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(8))) == [[[n, i] for i in range(200)] for n in range(8)]


@pytest.mark.parametrize("size", [1, 100_000])
def test_an_accumulated_output_is_cleared_and_every_block_runs(library, device, size):
    kernel = ar.TiledKernel(
        library,
        "count_blocks",
        lambda inputs, outputs: ar.Tiling(65535, zero_outputs=[0]),
        inputs=["x"],
        infer=lambda inputs: ar.TensorSpec((), "int32"),
    )
    binding = plan_of(kernel, device, np.zeros(size)).bind(x0=np.zeros(size))
    assert [binding.execute()["y0"] for _ in range(3)] == [65535 * 65536 // 2] * 3


@pytest.mark.parametrize(
    ("tiling", "message"),
    [
        (ar.Tiling(123408), "kernel scale has a block dim of 123408, but the limit is 1 to 65535"),
        (ar.Tiling(0), "block dim of 0"),
        (ar.Tiling(2.0), "block dim is 2.0, expected an integer"),
        (ar.Tiling(1, bytes(65)), "tiling has 65 bytes, but its declared maximum is 64"),
        (ar.Tiling(1, [1, 2]), "expected bytes or a NumPy array"),
        (ar.Tiling(1, workspaces=[1] * 127), "129 slots, but the limit is 128"),
        (ar.Tiling(1, workspaces=[-1]), "size is -1"),
        (ar.Tiling(1, workspaces=[2**63, 2**63]), "overflow 64 bits"),
        (ar.Tiling(1, key=5), "has no kernel scale_5"),
        (ar.Tiling(1, zero_outputs=[1]), "clears output 1"),
        ((1, b""), "gave a tuple, expected a Tiling"),
    ],
)
def test_launch_limits_are_checked_at_setup(library, device, tiling, message):
    kernel = scaling(library, lambda i, o: tiling, tiling_dtype=None, max_tiling_size=64)
    with pytest.raises(ar.Error, match=rf"ScaleOperation.*given float32\[10\].*{message}"):
        plan_of(kernel, device, X)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"count": 1}, "expected the fields"),
        (None, "expected the fields"),
        ((np.int64(2**32), 1), "field 'count'.*out of"),
        ((-1, 1), "field 'count'"),
        ((1.5, 1), "field 'count'"),
        (([1, 2], 1), "field 'count'"),
        ((1, 1e300), "field 'scale'.*out of the range"),
    ],
)
def test_tiling_fields_never_wrap_or_round(library, data, message):
    with pytest.raises(ar.Error, match=message):
        scaling(library, lambda inputs, outputs: ar.Tiling(1, data))(X)


def test_tiling_has_a_ceiling(library):
    kernel = scaling(library, lambda i, o: ar.Tiling(1, bytes((3 << 20) + 1)), tiling_dtype=None)
    with pytest.raises(ar.Error, match="the limit is 3145728"):
        kernel(X)


def test_a_workspace_past_32_bits_is_planned_exactly_and_not_allocated(library, device):
    kernel = scaling(library, lambda i, o: ar.Tiling(1, (0, 0), workspaces=[i[0].size]))
    g = ar.Graph()
    g.output("y", kernel(g.input("x", ("m", "n"), "float32")))
    runner = ar.Runner(g, device)
    plan = runner.setup(x=(147456, 32768))
    assert plan.tasks[0].args[2] == ("scratch", "workspace", 0, 4_831_838_208)
    assert plan.workspace_size == 4_831_838_208 + 512
    assert simulator.live().get("bytes", 0) < 1 << 30
    with pytest.raises(ar.Error, match="overflows 64 bits"):
        runner.setup(x=(2**32, 2**32))


def test_workspaces_of_no_bytes_are_fine(library, device):
    """Defect 16."""
    tiling = ar.Tiling(2, workspaces=[0, 0])
    kernel = scaling(library, lambda i, o: tiling, "fail_in_block_2", tiling_dtype=None)
    assert kernel(X, device=device).shape == X.shape
    assert plan_of(kernel, device, X).workspace_size == 0


def test_a_failed_launch_is_not_tried_again(library):
    """Defect 16."""
    plan, before = plan_of(scaling(library), "npu:0", X), simulator.calls()
    simulator.set("aclrtLaunchKernelWithConfig", 507000)
    with pytest.raises(ar.Error, match=r"ScaleOperation.*aclrtLaunchKernelWithConfig failed"):
        plan.execute(x0=X)
    assert (simulator.calls() - before)["aclrtLaunchKernelWithConfig"] == 1


def test_a_kernel_that_fails_is_named_with_its_info(library, device):
    kernel = scaling(library, entry="fail_in_block_2")
    info = re.escape("Scale IN[DT_FLOAT ND[10]] OUT[DT_FLOAT ND[10]]")
    for _ in range(2):
        with pytest.raises(ar.Error, match=f"ScaleOperation.*{info}.*returned 42 in block 2"):
            kernel(X) if device == "cpu" else kernel(X, device=device)


def test_a_binary_that_does_not_load_is_named(library, device, tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    for name in "text.so", "absent.so", "":
        with pytest.raises(ar.Error, match=f"cannot load {tmp_path / name}"):
            scaling(tmp_path / name)(X, device=device)
    other = "cpu" if device != "cpu" else "npu"
    with pytest.raises(ar.UnsupportedError, match=f"none for {device[:3]}"):
        scaling({other: library})(X, device=device)


def test_a_rebuilt_library_is_the_one_that_runs(device, tmp_path):
    kernels = []
    for value in 1, 2:
        source = f"int scale(float **args) {{ *args[1] = {value}; return 0; }}"
        kernels.append(scaling(compile_c(source, tmp_path / "k.so")))
        assert kernels[-1](X[:1], device=device) == value
    assert kernels[0](X[:1], device=device) == 1


def test_a_kernel_that_is_dropped_releases_its_binary(library):
    gc.collect()
    before, kernel = simulator.live().get("binaries", 0), affine(library)
    kernel(X), kernel(X, device="npu:0"), kernel(X, X, device="npu:0")
    assert simulator.live()["binaries"] == before + 1
    alive = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert alive() is None
    assert simulator.live().get("binaries", 0) == before


def test_an_object_that_gives_a_hook_and_holds_the_runner_is_collected(library, device):
    class Model:
        def __init__(self):
            self.runner = ar.Runner(graph_of(scaling(library, self.tile), X), device)
            self.binding = self.runner.setup().bind(x0=X)

        def tile(self, inputs, outputs):
            return ar.Tiling(1, (inputs[0].size, 2))

    model = Model()
    assert_same(model.binding.execute()["y0"], X * 2)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


FORMATS = [
    ("FRACTAL_NZ", (360, 17)),
    ("FRACTAL_NZ", (2, 3, 16, 32)),
    ("FRACTAL_NZ", (1, 1)),
    ("NC1HWC0", (2, 35, 3, 4)),
    ("NDC1HWC0", (2, 17, 2, 3, 2)),
    ("FRACTAL_Z", (18, 33, 2, 3)),
]


def copying(library, seen, source, target, infer=None):
    def tiling(inputs, outputs):
        seen.append((inputs[0].shape, inputs[0].stored_shape, inputs[0].format))
        return ar.Tiling(1, (inputs[0].nbytes, 0))

    ports = {"inputs": [ar.Port("x", format=source)], "outputs": [ar.Port("y", format=target)]}
    return scaling(library, tiling, "copy_bytes", infer=infer, **ports)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float32"])
@pytest.mark.parametrize(("format", "shape"), FORMATS)
def test_a_kernel_gets_the_format_that_it_declares(library, device, rng, format, shape, dtype):
    x, seen = random_array(rng, shape, dtype), []
    stored = blocked(x, format)
    as_stored = copying(library, seen, format, "ND", lambda _: ar.TensorSpec(stored.shape, dtype))
    assert_same(as_stored(x, device=device), stored)
    assert seen == [(shape, stored.shape, format)]
    given = ar.tensor(stored, device, format=format, logical_shape=shape)
    assert_same(copying(library, seen, format, format)(given).numpy(), x)


def test_formats_show_in_info_and_dumps(library, device, rng, tmp_path):
    x, g = random_array(rng, (20, 40), "float16"), ar.Graph()
    kernel = copying(library, [], "FRACTAL_NZ", "FRACTAL_NZ")
    twice = kernel(kernel(g.input("x", ("m", 40), "float16")))
    assert (twice.shape, twice.format) == (("m", 40), "FRACTAL_NZ")
    g.output("y", twice + kernel(g.constant("w", x)))
    runner = ar.Runner(g, device)
    kinds = [node.name.split("Operation")[0] for node in runner.nodes]
    assert kinds == ["TransData", "Scale", "Scale", "Scale", "TransData", "TransData", "Elewise"]
    nz = "DT_FLOAT16 FRACTAL_NZ[3, 2, 16, 16]"
    assert f"Scale IN[{nz}] OUT[{nz}]" in [task.info for task in runner.setup(x=x).tasks]
    with ar.dump(tmp_path):
        assert_same(runner(x=x)["y"], x + x)
    (step,) = steps_of(tmp_path)
    rows = [row for row in index_of(step) if row["Op Type"] == "ScaleOperation"]
    assert {(row["Format"], row["Shape"]) for row in rows} == {("fractal_nz", "3x2x16x16")}
    dumped = ar.load(step / runner.nodes[2].path / "after/outtensor0_y.bin")
    assert_same(dumped.array, blocked(x, "FRACTAL_NZ"))
    assert_same(dumped.logical(), x)


def test_a_format_that_cannot_hold_the_tensor_is_refused(library):
    for format, message in (
        ("NC1HWC0", "stores 4 axes"),
        ("FRACTAL_Z_3D", "cannot convert"),
        ("NZ", "not one of"),
    ):
        with pytest.raises(ar.Error, match=message):
            copying(library, [], format, None)(X)
