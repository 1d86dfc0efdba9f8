import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops
from helpers import (
    assert_close,
    assert_same,
    graph_of,
    index_of,
    random_array,
    run_python,
    steps_of,
)

pytestmark = pytest.mark.interleaved

X = np.random.default_rng(1).standard_normal((4, 8), dtype="float32")
W = np.random.default_rng(2).standard_normal((8, 8), dtype="float32")


@pytest.fixture
def layer(device):
    g = ar.Graph("Layer")
    x = g.input("x", ("n", 8), "float32")
    h = ops.rms_norm(x, g.constant("gamma", np.ones(8, "float32")))
    with g.scope("Mlp"), g.stream(1):
        h = ops.silu(ops.linear(h, g.constant("w", W)))
    g.output("y", h + x)
    return ar.Runner(g, device, optimize=False)


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def dump_once(root, runner, **inputs):
    """The graph's folder in a dump of one run."""
    with ar.dump(root):
        runner(inputs)
    return next(steps_of(root)[-1].glob("*_*/"))


def test_the_tree_is_msprobes(tmp_path, layer):
    top = dump_once(tmp_path, layer, x=X)
    number = layer.nodes[0].id[0]
    assert top == tmp_path / f"atb_dump_data/data/0_{os.getpid()}/0/{number}_Layer"
    ports = {
        "": "intensor0 intensor1 intensor2 outtensor0",
        "0_RmsNormOperation/": "intensor0_x1 intensor1_x2 outtensor0_output",
        "1_Mlp/": "intensor0 intensor1 outtensor0",
        "1_Mlp/0_LinearOperation/": "intensor0_input intensor1_weight outtensor0_output",
        "1_Mlp/1_ActivationOperation/": "intensor0_x outtensor0_y",
        "2_ElewiseOperation/": "intensor0_x intensor1_y outtensor0_output",
    }
    tensors = {
        f"{folder}{'before' if name.startswith('in') else 'after'}/{name}.bin"
        for folder, names in ports.items()
        for name in names.split()
    }
    params = {f"{folder}op_param.json" for folder in ports if "Operation" in folder}
    assert files_under(top) == tensors | params
    assert (top / "1_Mlp/0_LinearOperation/op_param.json").read_text() == (
        '{"enAccum":false,"hasBias":false,"matmulType":0,"outDataType":-1,"quantMode":0,'
        '"transposeA":false,"transposeB":true}\n'
    )
    for path in (tmp_path / "atb_dump_data").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640)


def test_tensors_and_their_index(tmp_path, layer):
    top = dump_once(tmp_path, layer, x=X)
    product = X / np.sqrt((X**2).mean(1, keepdims=True) + 1e-5) @ W.T
    activated = product / (1 + np.exp(-product))
    for name, expected in {
        "before/intensor0.bin": X,
        "1_Mlp/before/intensor1.bin": W,
        "1_Mlp/1_ActivationOperation/before/intensor0_x.bin": product,
        "1_Mlp/after/outtensor0.bin": activated,
        "after/outtensor0.bin": activated + X,
    }.items():
        assert_close(ar.load(top / name).array, expected, scale=5)

    rows = index_of(top.parent)
    assert {tmp_path / row["Tensor Path"] for row in rows} == set(top.rglob("*.bin"))
    assert [row["Op Type"][:2] for row in rows if row["Input/Output"] == "output"] == [
        "Rm", "Li", "Ac", "Ml", "El", "La",
    ]  # fmt: skip
    assert list(rows[9].values())[2:14] == [
        "Layer/Mlp/LinearOperation", "LinearOperation", f"{layer.nodes[0].id[0]}_1_0", "input",
        "1_weight", "float", "nd", "8x8",
        *(f"{f(W.astype('float64')):.6f}" for f in (np.max, np.min, np.mean, np.linalg.norm)),
    ]  # fmt: skip


def test_the_topology(tmp_path, layer):
    dump_once(tmp_path, layer, x=X)
    n = layer.nodes[0].id[0]
    top = json.loads(
        (tmp_path / f"atb_dump_data/info/layer/{os.getpid()}/Layer_{n}.json").read_text()
    )
    norm, mlp, add = top["nodes"]
    assert (top["opName"], top["opType"], top["param"]) == (f"Layer_{n}", "Layer", "")
    assert top["internalTensors"] == norm["outTensors"] + mlp["outTensors"]
    assert mlp["inTensors"] == [f"Layer_{n}_internal_0", f"Layer_{n}_input_2"]
    assert mlp["nodes"][1] == {
        "opName": f"ActivationOperation_{n}_1_1",
        "opType": "ActivationOperation",
        "param": {"activationType": 4, "dim": -1, "scale": 1.0},
        "inTensors": [f"Mlp_{n}_1_internal_0"],
        "outTensors": [f"Layer_{n}_internal_1"],
    }
    assert add["outTensors"] == top["outTensors"] == [f"Layer_{n}_output_0"]


def test_dumping_changes_neither_plan_nor_results_nor_synchronisations(tmp_path, layer):
    plain, explained = layer(x=X)["y"], layer.setup(x=X).explain()
    with ar.dump(tmp_path):
        assert_same(layer(x=X)["y"], plain)
        assert layer.setup(x=X).explain() == explained
    assert (layer.stats.syncs, layer.stats.cache_misses) == (2, 1)


def test_weights_are_stored_once(tmp_path, layer):
    with ar.dump(tmp_path) as dump:
        for rows in (4, 2, 4):
            layer.setup(x=X[:rows]).submit(x=X[:rows])
    weights = [path.stat() for path in tmp_path.rglob("intensor1_weight.bin")]
    assert (len(weights), len({weight.st_ino for weight in weights})) == (3, 1)
    distinct = {path.stat().st_ino: ar.load(path).array.nbytes for path in tmp_path.rglob("*.bin")}
    assert (dump.runs, dump.tensors, dump.bytes) == (3, 3 * 18, sum(distinct.values()))


def test_variables_are_snapshotted_in_stream_order(tmp_path, device):
    g = ar.Graph("Counter")
    count = g.variable("count", np.zeros((), "int32"))
    count += 1
    with g.stream(1):
        count *= 2
    plan = ar.Runner(g, device).setup()
    with ar.dump(tmp_path):
        for _ in range(8):
            plan.submit()
    for run, step in enumerate(steps_of(tmp_path)):
        start = 2 ** (run + 1) - 2
        seen = [
            ar.load(next(step.glob(f"*/{name}.bin"))).array
            for name in ("1_*/before/intensor0", "1_*/after/*", "3_*/before/intensor0", "after/*")
        ]
        assert seen == [start, start + 1, start + 1, 2 * start + 2]
    assert run == 7


def test_a_node_of_several_tasks_is_one_operator(tmp_path, device, rng):
    x = random_array(rng, (3, 4, 5), "float32")
    top = dump_once(tmp_path, ar.Runner(graph_of(lambda x: (-x).sum((0, 2)), x), device), x0=x)
    assert_same(ar.load(top / "1_ReduceOperation/before/intensor0_x.bin").array, -x)
    assert_close(
        ar.load(top / "1_ReduceOperation/after/outtensor0_output.bin").array, -x.sum((0, 2)), 5
    )


def test_unusual_tensors_get_a_file_and_a_row(tmp_path, device):
    arrays = [np.zeros((0, 2), "int8"), np.array([np.nan, -np.inf, 1], "float16"), np.array(True)]
    runner = ar.Runner(graph_of(lambda *xs: xs[0].reshape(2, 0), *arrays), device)
    top = dump_once(tmp_path, runner, **{f"x{i}": array for i, array in enumerate(arrays)})
    for index, array in enumerate(arrays):
        assert_same(ar.load(top / f"before/intensor{index}.bin").array, array)
    assert [",".join(list(row.values())[9:14]) for row in index_of(top.parent)[:3]] == [
        "0x2,N/A,N/A,N/A,N/A",
        "3,1.000000,-inf,nan,nan",
        ",N/A,N/A,N/A,N/A",
    ]


def test_a_tensor_larger_than_the_staging_pool(tmp_path, device, rng):
    x = random_array(rng, 2_500_001, "float32")
    with ar.dump(tmp_path, staging_bytes=2 << 20) as dump:
        ar.Runner(graph_of(lambda x: -x, x), device)(x0=x)
    assert 0 < dump.peak_staging_bytes <= 2 << 20
    last = index_of(steps_of(tmp_path)[0])[-1]
    assert_same(ar.load(tmp_path / last["Tensor Path"]).array, -x)
    assert (last["Max"], last["Norm"]) == (
        f"{-x.min():.6f}",
        f"{np.linalg.norm(x.astype(float)):.6f}",
    )


def test_an_existing_dump_is_continued_and_never_overwritten(tmp_path, layer):
    for scale in range(2):
        with ar.dump(tmp_path):
            for _ in range(16):
                layer(x=X * scale)
    steps = steps_of(tmp_path)
    assert [step.name for step in steps] == [str(number) for number in range(32)]
    for number, step in enumerate(steps):
        assert len(index_of(step)) == 18
        assert_same(ar.load(next(step.glob("*/before/intensor0.bin"))).array, X * (number // 16))


def test_runners_on_many_threads_share_a_step(tmp_path, device):
    runners = [ar.Runner(graph_of(lambda x: -x, X), device) for _ in range(8)]
    with ar.dump(tmp_path), ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda runner: runner(x0=X), runners * 3))
    assert [len(index_of(step)) for step in steps_of(tmp_path)] == [8 * 4] * 3


def test_names_stay_text(tmp_path, device):
    g = ar.Graph("../up")
    with g.scope('=a/b, "注意"'):
        g.output("y", -g.input("x", X.shape, "float32"))
    root = tmp_path / "my dump, 1"
    top = dump_once(root, ar.Runner(g, device), x=X)
    assert top.name.endswith("_.._up")
    assert (top / "0__a_b___注意_/0_ElewiseOperation").is_dir()
    assert all((root / row["Tensor Path"]).is_file() for row in index_of(top.parent))
    assert list(tmp_path.iterdir()) == [root]


def test_a_failed_node_has_inputs_and_no_outputs(tmp_path, device):
    index = np.array([9])
    runner = ar.Runner(graph_of(lambda x, i: (-x)[i], X, index), device)
    with pytest.raises(ar.Error, match="index 9"), ar.dump(tmp_path):
        runner(x0=X, x1=index)
    (gather,) = tmp_path.rglob("1_GatherOperation")
    assert_same(ar.load(gather / "before/intensor1_indices.bin").array, index)
    assert not (gather / "after").exists()
    assert not (gather.parent / "after").exists()


def test_a_failed_write_raises_and_leaves_no_torn_file(tmp_path, device):
    code = """
        import resource, sys, numpy as np, ascend_runner as ar
        g = ar.Graph("G")
        g.output("y", g.input("x", 1, "float32") + g.constant("w", np.ones(1 << 20, "float32")))
        runner = ar.Runner(g, sys.argv[2])
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))
        try:
            with ar.dump(sys.argv[1]):
                runner(x=[1])
        except ar.Error as error:
            print(error)
        assert runner(x=[1])["y"][0] == 2
    """
    assert "File too large" in run_python(code, tmp_path, device)
    for path in files_under(tmp_path / "atb_dump_data/data"):
        is_text = path.endswith((".json", ".txt"))
        assert is_text or ar.load(tmp_path / "atb_dump_data/data" / path).array == 1
    assert "File too large" in ar.compare(tmp_path, tmp_path).problems[0]


def test_a_dump_that_cannot_start(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(ar.Error, match=r"cannot create the folder .*file"),
        ar.dump(tmp_path / "file"),
    ):
        pass
    with ar.dump(tmp_path), pytest.raises(ar.Error, match="already in progress"), ar.dump(tmp_path):
        pass
