import json
from collections import Counter
from itertools import pairwise

import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner import ops

X = np.ones((64, 64), "float32")


def branches():
    g = ar.Graph("Branches")
    x, parts = g.input("x", X.shape, "float32"), []
    for stream in range(3):
        with g.stream(stream):
            parts.append(ops.tanh(x @ x) * stream)
    g.output("y", parts[0] + parts[1] + parts[2])
    return g


def test_every_task_has_its_phases_and_description(device):
    runner = ar.Runner(branches(), device)
    runner(x=X)
    with ar.profile() as profile:
        for _ in range(3):
            runner(x=X)
    runner(x=X)
    planned = Counter((task.name, task.stream) for task in runner.setup().tasks)
    assert (
        Counter((task.name, task.stream) for task in profile.tasks) == planned + planned + planned
    )
    task = next(task for task in profile.tasks if task.node_type == "LinearOperation")
    assert list(task.phases) == ["await", "prepare", "launch", "compute", "callback"]
    assert task.phases["compute"] > 0
    assert (task.device, task.outputs) == (device, (("float32", "ND", (64, 64)),))
    rows = [line.split() for line in str(profile).splitlines()[1:]]
    assert {row[0]: int(row[1]) for row in rows} == Counter(t.operator for t in profile.tasks)


def test_the_trace_has_a_track_per_stream_and_no_slice_overlaps(device, tmp_path):
    plans = [ar.Runner(branches(), device).setup() for _ in range(2)]
    with ar.profile(tmp_path / "trace.json"):
        for run in [plan.submit(x=X) for plan in plans * 3]:
            run.wait()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert len(slices) == 6 * len(plans[0].tasks)
    assert sorted(tracks.values()) == ["stream 0", "stream 1", "stream 2"]
    for track, name in tracks.items():
        own = [event for event in slices if event["tid"] == track]
        assert {f"stream {event['args']['stream']}" for event in own} == {name}
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(own))


def test_later_segments_are_profiled(device):
    g = ar.Graph()
    g.output("y", ops.tanh(ops.flatnonzero(g.input("x", 3, "float32")).astype("float32")))
    with ar.profile() as profile:
        ar.Runner(g, device)(x=[1, 0, 1])
    assert profile.tasks[-1].outputs == (("float32", "ND", (2,)),)
    assert len({task.run for task in profile.tasks}) == 1


def test_a_trace_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    with pytest.raises(ar.Error, match="folder does not exist"):
        ar.profile(tmp_path / "absent/trace.json").__enter__()
