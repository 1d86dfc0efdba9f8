"""`compare` on PyTorch dumps of SmolLM2, beside `msprobe compare`, and on a long index."""

import json
import sys
import tempfile
from pathlib import Path

from common import Row
from comparing import MSPROBE, ours, timed

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import probed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = {
    "a second run": ({"steps": 1}, 0),
    "a wrong kernel halfway": ({"fault": ["silu", 15, 1.1]}, 1),
    "bfloat16": ({"dtype": "bfloat16"}, 0),
}


def against_msprobe(root):
    write = probed.Writer(root)
    golden = write(MODEL, length=32)
    size = sum(path.stat().st_size for path in golden.rglob("*.pt")) / 1e9
    for name, (options, status) in TARGETS.items():
        sides = golden, write(MODEL, length=32, **options)
        seconds, megabytes = ours(sides, status)
        indexes = [next(side.rglob("dump.json")) for side in sides]
        report = Path(root, name.replace(" ", "_"))
        peer, _ = timed(MSPROBE, "compare", "-gp", indexes[0], "-tp", indexes[1], "-o", report)
        assert list(report.iterdir()), "msprobe wrote no result"
        figures = f"{seconds:.2f} s, {megabytes:.0f} MB", f"msprobe, {peer:.1f} s"
        yield Row(
            f"compare, {size:.1f} GB, {name}", *figures, f"{peer / seconds:.0f} times as fast"
        )
    write.close()


def write_index(path, megabytes):
    """Statistics, laid out as the writer does."""

    def tensor(number):
        figures = {"Max": 1 + number / 7, "Min": -1 / 3, "Mean": 1 / 7, "Norm": number + 1 / 3}
        return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [1, 32, 576], **figures}

    def record(at):
        return {
            "input_args": [tensor(at), tensor(0)],
            "input_kwargs": {},
            "output": [tensor(at + 1)],
        }

    count = megabytes * 10**6 // len(json.dumps({"data": {"name": record(10**5)}}, indent=1))
    data = {f"Tensor.__mul__.{at}.forward": record(at) for at in range(count)}
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"task": "statistics", "data": data}, indent=1))
    return [path.parents[2]] * 2


def long_index(root):
    pairs = (write_index(Path(root, f"{x}/step0/proc1/dump.json"), x) for x in (50, 500))
    small, large = (ours(pair, rounds=1) for pair in pairs)
    figures = (f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in (large, small))
    ratio = f"{large[0] / small[0]:.1f} times the time"
    return Row(
        "compare, two dump.json of 500 MB", next(figures), f"a tenth, {next(figures)}", ratio
    )


def measure():
    with tempfile.TemporaryDirectory() as root:
        yield from against_msprobe(root)
        yield long_index(root)
