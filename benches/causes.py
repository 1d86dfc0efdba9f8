"""How often `compare` names a planted fault first, and whether it is quiet about healthy pairs."""

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import ascend_runner as ar
from common import Row
from huggingface_hub import hf_hub_download

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import planting
import simulator
from subjects import Blocks, Decoder, Encoder

os.environ["ASCEND_HOME_PATH"] = str(simulator.ROOT)
SETTINGS = list(itertools.product(["float16", "bfloat16"], ["cpu", "npu:0"]))
KINDS = "weight", "operator", "kernel", "input", "structure", "parameter"
CONTENTS = {
    "tensors": lambda dump, _: dump,
    "statistics alone": planting.statistics_alone,
    "outputs alone": planting.outputs_alone,
}


def subjects():
    """Each with its kinds of fault, and how many to plant."""
    yield Decoder("HuggingFaceTB/SmolLM2-135M-Instruct"), KINDS, 36
    yield Encoder(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), KINDS[:-1], 40
    yield from ((Blocks(seed), KINDS, 24) for seed in range(6))


def dumped(subject, inputs, path, dtype="float32", device="cpu", **options):
    _, run = subject.build(dtype, device, **options)
    with ar.dump(path):
        run(inputs)
    return path


def compared(golden, target):
    """For each kind of content. The target and what is made of it are then removed."""
    results = {}
    for content, reduce in CONTENTS.items():
        sides = [x.with_name(f"{x.name} {content}") for x in (golden, target)]
        sides = [
            new if new.exists() else reduce(x, new)
            for x, new in zip((golden, target), sides, strict=True)
        ]
        results[content] = ar.compare(*sides)
    for path in target.parent.glob(f"{target.name}*"):
        shutil.rmtree(path)
    return results


def faults():
    seeds = itertools.count()
    for subject, kinds, count in subjects():
        with tempfile.TemporaryDirectory() as root:
            inputs, target = subject.inputs(next(seeds)), Path(root, "target")
            golden = dumped(subject, inputs, Path(root, "golden"))
            opened = ar.open_dump(golden)
            for at in range(count):
                dtype, device = SETTINGS[(at + at // len(kinds)) % len(SETTINGS)]
                run = planting.Run(subject, inputs, dtype, device, target, next(seeds))
                planted = getattr(run, kinds[at % len(kinds)])(opened)
                yield (
                    planted,
                    f"{type(subject).__name__} {dtype} {device} {run.size}",
                    compared(golden, target),
                )
    for seed, (dtype, device) in enumerate(SETTINGS * 3):
        with tempfile.TemporaryDirectory() as root:
            planted = planting.precision(Path(root), dtype, device, seed)
            yield planted, dtype, compared(Path(root, "golden"), Path(root, "target"))


def on_one_thread(subject, seed, path):
    code = f"""
import pickle, sys
sys.path[:0] = {sys.path!r}
import causes
subject = pickle.load(sys.stdin.buffer)
causes.dumped(subject, subject.inputs({seed}), sys.argv[1])
"""
    settings = {"env": os.environ | {"RAYON_NUM_THREADS": "1"}, "input": pickle.dumps(subject)}
    subprocess.run([sys.executable, "-c", code, path], check=True, **settings)
    return path


def healthy():
    for number, (subject, _, _) in enumerate(subjects()):
        subject.steps = 3
        for seed in 100 + number, 205 + number:
            with tempfile.TemporaryDirectory() as root:
                inputs, target = subject.inputs(seed), Path(root, "target")
                golden = dumped(subject, inputs, Path(root, "golden"), optimize=seed < 200)
                settings = [
                    *SETTINGS[seed < 200 :: 2],
                    ("float32", "cpu" if seed > 200 else "npu:0"),
                ]
                for setting in [*settings, SETTINGS[number % 4]]:
                    yield (
                        f"{type(subject).__name__} {seed} {setting}",
                        compared(golden, dumped(subject, inputs, target, *setting)),
                    )
                if number < 3 and seed < 200:
                    yield "one thread", compared(golden, on_one_thread(subject, seed, target))


def brief(result):
    return [f"{x.kind} {x.op} {x.size}: {x.reason}" for x in result.causes[:1]]


def measure():
    named, total, alarms, pairs = Counter(), 0, Counter(), 0
    for what, results in healthy():
        pairs += 1
        for content, result in results.items():
            alarms[content] += bool(result.causes)
            if result.causes:
                print(f"alarm, {content}: {what}: {brief(result)}", file=sys.stderr)
    for planted, what, results in faults():
        total += 1
        for content, result in results.items():
            is_right = planted.is_named_by if content == "tensors" else planted.is_at
            is_named = any(map(is_right, result.causes[:1]))
            named[content] += is_named
            if content == "tensors" and not is_named:
                print(f"missed: {what}: {planted}: {brief(result)}", file=sys.stderr)
    for content in CONTENTS:
        yield Row(
            f"The first cause, from {content}",
            f"{named[content]} of {total} faults",
            f"{alarms[content]} of {pairs} healthy pairs have one",
            f"{named[content] / total:.1%}",
        )
