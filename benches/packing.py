"""The packer on minimalloc's cases, and plans' intermediates beside ATB's default solver.

Set MINIMALLOC to the folder of google/minimalloc's "challenging" CSV files.
"""

import csv
import itertools
import os
import random
import time
from pathlib import Path

import ascend_runner as ar
import numpy as np
from common import Row
from huggingface_hub import hf_hub_download

GRAPHS = 2000


def timed_height(buffers, seconds=None):
    start = time.perf_counter()
    offsets = ar.memory.pack(buffers, seconds)
    elapsed = time.perf_counter() - start
    lower, upper, size = np.transpose(buffers)
    low, high = np.array(offsets), offsets + size
    meet = (lower[:, None] < upper) & (low[:, None] < high)
    assert (meet & meet.T).sum() == len(buffers), "two buffers overlap"
    return high.max(), elapsed


def greedy_height(buffers):
    """The largest first, each into the smallest gap that holds it."""
    placed = []
    for lower, upper, size in sorted(buffers, key=lambda buffer: -buffer[2]):
        gaps, top = [], 0
        for low, high in sorted(x[2:] for x in placed if x[0] < upper and lower < x[1]):
            gaps += [(low - top, top)] * (low - top >= size)
            top = max(top, high)
        offset = min(gaps, default=(0, top))[1]
        placed.append((lower, upper, offset, offset + size))
    return max(high for *_, high in placed)


def hard_cases(folder):
    quick, greedy, solved = [], [], []
    for path in sorted(folder.glob("*.csv")):
        rows = csv.DictReader(path.read_text().splitlines())
        buffers = [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows]
        bound = max(sum(n for low, up, n in buffers if low <= t < up) for t, _, _ in buffers)
        height, seconds = timed_height(buffers)
        quick.append((height / bound, seconds))
        greedy.append(greedy_height(buffers) / bound)
        end, capacity = max(upper for _, upper, _ in buffers), int(path.suffixes[0][1:])
        mirrored = [(end - upper, end - lower, size) for lower, upper, size in buffers]
        random.Random(0).shuffle(mirrored)
        solved.append([timed_height(x, 10)[0] <= capacity for x in (buffers, mirrored)])
    (ratio, seconds), (plain, turned) = np.max(quick, axis=0), np.sum(solved, axis=0)
    ours = f"{ratio:.2f} of the bound, {seconds * 1e3:.0f} ms"
    peer = f"greedy {max(greedy):.2f} of the bound"
    yield Row(f"The worst of {len(quick)} hard packings", ours, peer, f"{ratio / max(greedy):.2f}")
    ours = f"{plain} fit; {turned} mirrored and shuffled"
    yield Row("  with seconds=10", ours, "minimalloc: all, as published", "")


def atb_plan(plan):
    """ATB's block solver on the plan's tensors, with our padding: its size, and the tensors.

    A tensor takes the first free block that holds it, whole. It is freed after its last reader,
    unless a side stream reads it or nothing does.
    """
    tensors, latest = [], {}
    for index, task in enumerate(plan.tasks):
        for role, region, offset, size in task.args:
            if region == "workspace" and size and role == "output":
                latest[offset] = {"size": ar.memory.align(size + 32), "born": index, "readers": []}
                tensors.append(latest[offset])
            elif region == "workspace" and size and role == "input":
                latest[offset]["readers"].append((index, task.stream))
    events = [(x["born"], 0, n) for n, x in enumerate(tensors)]
    freed = [(n, x["readers"]) for n, x in enumerate(tensors) if x["readers"]]
    events += [(by[-1][0], 1, n) for n, by in freed if not any(stream for _, stream in by)]
    blocks, peak = [], 0
    for _, is_end, number in sorted(events):
        if is_end:
            next(block for block in blocks if block[1] == number)[1] = None
            while blocks and blocks[-1][1] is None:
                blocks.pop()
            continue
        size = tensors[number]["size"]
        free = next((block for block in blocks if block[1] is None and block[0] >= size), None)
        if free is None:
            blocks.append(free := [size, None])
        free[1], peak = number, max(peak, sum(block[0] for block in blocks))
        tensors[number]["offset"] = sum(block[0] for block in blocks[: blocks.index(free)])
    return peak, tensors


def has_race(plan, tensors):
    """Whether a tensor takes another's memory while a use of that one may still be running."""
    earlier, last = [], {}
    for index, task in enumerate(plan.tasks):
        direct = {*task.waits, last.get(task.stream)} - {None}
        earlier.append(direct.union(*(earlier[x] for x in direct)))
        last[task.stream] = index
    return any(
        old["offset"] < new["offset"] + new["size"]
        and new["offset"] < old["offset"] + old["size"]
        and not {old["born"], *(index for index, _ in old["readers"])} <= earlier[new["born"]]
        for old, new in itertools.combinations(tensors, 2)
    )


def random_plan(rng):
    g, streams, share = ar.Graph(), rng.randint(2, 4), rng.choice([0.05, 0.2, 1])
    values = [g.input("x", 256, "float32")]
    for _ in range(rng.randint(5, 80)):
        a, b = (rng.choice(values[-8:]) for _ in "ab")
        with g.stream(rng.randrange(streams) if rng.random() < share else 0):
            rows = ar.ops.broadcast_to(a[:1], 1 << rng.randint(4, 14))
            values.append(rows + b[:1] if rng.random() < 0.6 else -a)
    g.output("y", sum(value[:1] for value in values[-8:]))
    return ar.Runner(g, optimize=False).setup()


def model_plans():
    decoder = ar.Decoder("HuggingFaceTB/SmolLM2-135M-Instruct")
    yield "SmolLM2", [decoder.plan(tokens) for tokens in (1, 5, 128)]
    runner = ar.Runner(ar.from_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))
    names = "input_ids", "attention_mask", "token_type_ids"
    yield "MiniLM", [runner.setup(dict.fromkeys(names, x)) for x in [(1, 16), (1, 128), (8, 256)]]


def measure():
    if folder := os.environ.get("MINIMALLOC"):
        yield from hard_cases(Path(folder))
    for name, plans in model_plans():
        ours = max(plan.intermediate_size / plan.lower_bound for plan in plans)
        peer = min(atb_plan(plan)[0] / plan.lower_bound for plan in plans)
        sizes = f"at most {ours:.3f} of the bound", f"ATB's solver at least {peer:.3f}"
        yield Row(f"Intermediates of {name}, three shapes", *sizes, f"{ours / peer:.2f}")
    rng = random.Random(0)
    plans = [random_plan(rng) for _ in range(GRAPHS)]
    solved = zip(plans, map(atb_plan, plans), strict=True)
    ratios = [
        plan.intermediate_size / size for plan, (size, at) in solved if not has_race(plan, at)
    ]
    yield Row(
        f"Intermediates of {GRAPHS} graphs on 2 to 4 streams",
        f"larger in {sum(ratio > 1 for ratio in ratios)}",
        f"ATB's solver, in the {len(ratios)} where it has no race",
        f"{np.median(ratios):.2f} at the median, {max(ratios):.2f} at worst",
    )
