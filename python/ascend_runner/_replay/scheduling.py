"""Judging many operators, on two threads that Ctrl-C does not have to wait for."""

import math
import queue
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from .._arrays import as_dtype
from .._dumps.read import DumpedOperator
from .engine import Engine
from .judging import ReplayedOperator, verdict

# One reads and computes while the other is in Python. The kernels use every core either way.
_THREADS = 2
_KEPT_SHARE = 0.5
"""Of the dump's size, for weights that have been widened."""
_PATIENCE_SECONDS = 0.1


def _bytes_in(dump: Sequence[DumpedOperator]) -> int:
    readable = (x.stored for node in dump for x in node.tensors if not x.error)
    distinct = {x._record.identity: x for x in readable if x.has_data and not x.is_opaque}
    return sum(math.prod(x.shape) * as_dtype(x.dtype).itemsize for x in distinct.values())


def judge_all(
    dump: Sequence[DumpedOperator], progress: Callable[[int, int], object] | None
) -> list[ReplayedOperator]:
    # An operator's steps are judged together, so that its weight is prepared once.
    groups = defaultdict(list)
    for node in dump:
        groups[re.sub(r"(^|/)\d+/", r"\1", node.path, count=1)].append(node)
    waiting, stop = iter(groups.values()), threading.Event()
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room = int(_bytes_in(dump) * _KEPT_SHARE / _THREADS) if len(groups) < len(dump) else 0

    def work() -> None:
        engine = Engine(None, room, stop)
        try:
            for nodes in waiting:
                engine.check_stop()
                engine.keep_anew(len(nodes) > 1)
                finished.put({node: verdict(node, engine) for node in nodes})
        except BaseException as error:
            finished.put(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(_THREADS)]
    judged: dict[DumpedOperator, ReplayedOperator] = {}
    try:
        for thread in threads:
            thread.start()
        while len(judged) < len(dump):
            with suppress(queue.Empty):
                if isinstance(found := finished.get(timeout=_PATIENCE_SECONDS), BaseException):
                    raise found
                judged |= found
            if progress:
                progress(len(judged), len(dump))
    finally:
        stop.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(_PATIENCE_SECONDS)
    return [judged[node] for node in dump]
