"""SmolLM2's decoding speed beside the memory-bandwidth bound, and its workspace beside its bound.

A step reads every weight once, so a plain read of that many bytes on all cores is its bound.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import ascend_runner as ar
import numpy as np
from common import Row, best_seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, ROUNDS = 16, 8


def plain_reads(size, threads, cores):
    """Ways to read `size` bytes on all cores. Which is quickest depends on the machine."""
    parts = np.ones((cores, 2, size // (cores * 8)), "float32")
    readers = [lambda part: part.view("int32").max(), lambda part: np.dot(*part)]
    return [lambda reader=reader: list(threads.map(reader, parts)) for reader in readers]


def measure():
    cores = len(os.sched_getaffinity(0))
    for dtype in ("float32", "bfloat16", "float16"):
        decoder = ar.Decoder(MODEL, dtype=dtype)
        steps = decoder.steps(decoder.tokenizer.encode("Once upon a time"), 2 + STEPS * ROUNDS)
        next(steps), next(steps)
        plans = {n: decoder.runner.setup(tokens=n, positions=n, block_ids=9) for n in (1, 5, 128)}
        weights = {a[1]: a[3] for task in plans[1].tasks for a in task.args if "weight" in a[1]}
        with ThreadPoolExecutor(cores) as threads:
            reads = plain_reads(sum(weights.values()), threads, cores)
            ours, *plain = best_seconds(steps.__next__, *reads, rounds=ROUNDS, calls=STEPS)
        bound = min(plain)
        speeds = f"{1 / ours:.0f} tokens/s", f"bandwidth bound {1 / bound:.0f} tokens/s"
        yield Row(f"SmolLM2-135M decoding, {dtype}", *speeds, f"{bound / ours:.2f} of the bound")
        tokens, plan = max(plans.items(), key=lambda p: p[1].intermediate_size / p[1].lower_bound)
        size, least = plan.intermediate_size, plan.lower_bound
        work = f"  its intermediates (worst of 1, 5 and 128 tokens: {tokens})"
        yield Row(
            work, f"{size:,} B", f"lower bound {least:,} B", f"{size / least:.3f} of the bound"
        )
