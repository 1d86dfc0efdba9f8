"""Vision and audio networks from ONNX on the CPU, beside ONNX Runtime with all its fusions."""

import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ascend_runner as ar
import numpy as np
import onnxruntime
import transformers as tf
from common import Row, best_seconds

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import networks
from networks import NETWORKS, of_transformers

IMAGE = 3, 224, 224
# Each has its maker, an input's shape and the batch sizes.
SUBJECTS = {
    "ResNet-50": (NETWORKS["ResNet"][0], IMAGE, (1, 8)),
    "MobileNetV3-Large": (NETWORKS["MobileNetV3"][0], IMAGE, (1, 8)),
    "EfficientNet-B0": (NETWORKS["EfficientNet"][0], IMAGE, (1, 8)),
    "a detector like YOLOv8n": (NETWORKS["detector"][0], (3, 640, 640), (1,)),
    "ConvNeXt-Tiny": (of_transformers(tf.ConvNextModel, None), IMAGE, (1,)),
    # The kernels were not tuned on these.
    "ResNet-18": (of_transformers(tf.ResNetModel, None, networks.RESNET_18), IMAGE, (1, 8)),
    "MobileNetV2": (of_transformers(tf.MobileNetV2Model, None), IMAGE, (1, 8)),
    "DINOv2-small": (NETWORKS["DINOv2"][0], IMAGE, (1,)),
    "a text reader": (NETWORKS["text reader"][0], (1, 32, 128), (1, 8)),
    "wav2vec2-base": (NETWORKS["wav2vec2"][0], (32000,), (1,)),
    "Whisper-tiny's encoder": (NETWORKS["Whisper encoder"][0], (80, 3000), (1,)),
}


def exported(name, path):
    make, shape, _ = SUBJECTS[name]
    sizes = [[(2, *shape)], [(1, *shape)]]
    return networks.export(networks.prepared(make, False, sizes[0]), path, sizes, dynamo=False)


def seconds(path, shapes):
    """Ours and the peer's, for each shape."""
    runner, options = ar.Runner(ar.from_onnx(path)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options)
    for inputs in (networks.inputs_for([shape]) for shape in shapes):
        runs = functools.partial(runner, inputs), functools.partial(session.run, None, inputs)
        start, ours, peer = time.perf_counter(), runs[0]()["out"], runs[1]()[0]
        np.testing.assert_allclose(ours, peer, rtol=0, atol=2e-3 * abs(peer).max())
        calls = min(max(int(0.3 / (time.perf_counter() - start)), 1), 8)
        # ONNX Runtime's threads spin for a while after a run, and would slow whoever comes next.
        pause = functools.partial(time.sleep, 0.1 / calls)
        yield best_seconds(*runs, pause, rounds=7, calls=calls)[:2]


def measure():
    shares = []
    for name, (_, shape, batches) in SUBJECTS.items():
        with tempfile.TemporaryDirectory() as root:
            path = exported(name, Path(root, "model.onnx"))
            times = seconds(path, [(batch, *shape) for batch in batches])
            for batch, (ours, peer) in zip(batches, times, strict=True):
                shares += [ours / peer] * (name != "ResNet-50")
                figures = f"{ours * 1e3:.1f} ms", f"ONNX Runtime {peer * 1e3:.1f} ms"
                yield Row(f"{name}, batch {batch}", *figures, f"{ours / peer:.2f} of its time")
    yield Row(
        "All but ResNet-50", "", "", f"geometric mean {statistics.geometric_mean(shares):.2f}"
    )
