"""Tasks and bytes in plans for an Atlas A2, made on the simulator. They are counts, not timings."""

import os
import sys
import tempfile
from pathlib import Path

import ascend_runner as ar
from common import Row

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import families
import simulator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The last figure is vllm-ascend's, counted from its source.
LAYERS = [
    ("llama", None, 10),
    ("qwen3", None, 10),
    ("qwen3", "W8A8_DYNAMIC", 12),
    ("qwen3", "W8A8", 12),
    ("mixtral", None, 14),
    ("qwen3_moe", None, 14),
]


def layer(name, scheme, folder):
    families.write(model := folder / "float", name, **families.SERVED)
    if scheme:
        families.quantize(folder / "float", model := folder / "quantised", lambda _: scheme)
    short, long = (ar.Decoder(model, dtype="bfloat16", device="npu:0", layers=n) for n in (2, 3))
    return [len(long.plan(tokens).tasks) - len(short.plan(tokens).tasks) for tokens in (1, 512)]


def prompt(decoder, positions):
    """The bytes that a chunk of 512 tokens writes, but for its rows of the cache."""
    for name, cache in decoder.runner.variables.items():
        shape = positions // cache.shape[1], *cache.shape[1:]
        decoder.runner.set_variable(name, ar.empty(shape, cache.dtype, "npu:0"))
    table = 1, shape[0]
    plan = decoder.runner.setup(tokens=512, positions=512, block_table=table, last_tokens=1)
    args = [arg for task in plan.tasks for arg in task.args if arg[0] in ("output", "scratch")]
    return sum(size for _, region, _, size in args if "variable" not in region), plan.workspace_size


def measure():
    os.environ["ASCEND_HOME_PATH"] = str(simulator.ROOT)
    for name, scheme, theirs in LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            step, chunk = layer(name, scheme, Path(folder))
        work = f"Tasks in a layer of {name}, {scheme or 'bfloat16'}: a step; a prompt"
        yield Row(work, f"{step}; {chunk}", f"vllm-ascend {theirs}", f"{step / theirs:.1f} times")
    decoder = ar.Decoder(MODEL, dtype="bfloat16", device="npu:0")
    for positions in 2048, 8192:
        written, workspace = (f"{size / 2**20:.0f} MiB" for size in prompt(decoder, positions))
        work = f"SmolLM2, 512 tokens among {positions:,}: written; workspace"
        yield Row(work, f"{written}; {workspace}", "", "")
