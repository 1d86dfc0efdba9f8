import time
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    ratio: str


def best_seconds(*functions, rounds=15, calls=1):
    """Each function's best time per call. They take turns, so that noise hits them alike."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            best[index] = min(best[index], (time.perf_counter() - start) / calls)
    return best
