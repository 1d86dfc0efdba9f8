"""No command loses an input, an earlier output or a report."""

import resource
import signal
import subprocess
import sys

import ascend_runner as ar
import numpy as np
import onnx
import pytest
import safetensors.numpy
from helpers import assert_same, cli
from own_dump import dumped

X = np.linspace(-1, 1, 10_000, dtype="float32")
COMMAND = f"{sys.executable} -m ascend_runner"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The bytes of every file in the working folder."""
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[n] x) => (float[n] y) { y = Relu(x) }""")
    onnx.save(model, "m.onnx")
    np.save("x.npy", X), np.savez("x.npz", x=X), ar.save("x.bin", X)
    (tmp_path / "link.npy").symlink_to("x.npy")
    (tmp_path / "map.json").write_text("{}")
    dumped(tmp_path / "d")
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx x.npz -o x.npz",
        "run m.onnx x=x.npy -o link.npy",
        "run m.onnx x.npy --profile m.onnx",
        "convert x.bin x.bin --format FRACTAL_NZ",
        "compare x.npy x.bin --csv x.npy",
        "compare x.npy x.bin --map map.json --html map.json",
        "compare d d --csv d/atb_dump_data/data/*/0/statistic.csv",
        "replay d --html d/atb_dump_data/data/*/0/0_*/1_*/op_param.json",
        "compare d d --csv report --html report",
        "run m.onnx x.npy -o y.csv",
        "compare d d --csv report.xlsx",
        "replay d --html report.pdf",
    ],
)
def test_an_input_is_never_replaced_and_a_suffix_never_lies(files, command):
    before = files()
    done = subprocess.run(f"{COMMAND} {command}", shell=True, capture_output=True, text=True)
    assert (done.returncode, "cannot write" in done.stderr, files()) == (2, True, before)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("y.npy", np.load),
        ("y.NPZ", lambda path: np.load(path)["y"]),
        ("y.safetensors", lambda path: safetensors.numpy.load_file(path)["y"]),
        ("y.bin", lambda path: ar.load(path).array),
    ],
)
def test_run_writes_the_format_of_the_suffix(files, name, read):
    assert cli("run", "m.onnx", "x.npy", "-o", name).returncode == 0
    assert_same(read(name), np.maximum(X, 0))


def _fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


@pytest.mark.parametrize(
    "command",
    [
        *(f"run m.onnx x.npy -o old.{suffix}" for suffix in ("npz", "npy", "bin", "safetensors")),
        *(f"convert x.bin old.{suffix}" for suffix in ("npy", "bin", "safetensors")),
        "run m.onnx x.npy --profile old.json",
        "compare d d --csv old.csv",
        "replay d --html old.html",
    ],
)
def test_a_full_disk_leaves_the_old_file_whole(tmp_path, files, command):
    (tmp_path / command.split()[-1]).write_bytes(b"old")
    before, arguments = files(), f"{COMMAND} {command}".split()
    done = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=_fill_the_disk)
    assert (done.returncode, command.split()[-1] in done.stderr, files()) == (2, True, before)


@pytest.mark.parametrize(
    ("redirection", "status"), [(">&-", 0), ("2>&-", 0), (">/dev/full", 2), ("> >(true)", None)]
)
def test_reports_are_written_whatever_happens_to_the_streams(tmp_path, files, redirection, status):
    command = f"{COMMAND} compare d d --json --csv r.csv --html r.html {redirection}"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert (done.returncode in (0, 2), "Traceback" in done.stderr) == (True, False)
    assert status in (None, done.returncode)
    assert (tmp_path / "r.csv").read_text("utf-8-sig").startswith("op,name,verdict")
    assert (tmp_path / "r.html").read_text().rstrip().endswith("</html>")
