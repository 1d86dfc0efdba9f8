"""Models that faults are planted in. Each builds a runner, with any change to its weights."""

import functools
from unittest import mock

import ascend_runner as ar
import ml_dtypes
import numpy as np
import onnx
from ascend_runner import ops
from ascend_runner.models.weights import Weights
from onnx import numpy_helper


def unchanged(name, array):
    return array


class Blocks:
    """A small transformer of random weights. The seed chooses its sizes and its layers' forms."""

    def __init__(self, seed):
        self.seed, self.width = seed, (32, 48, 64)[seed % 3]

    def inputs(self, seed):
        return {"x": np.random.default_rng(seed).standard_normal((5 + seed % 9, self.width))}

    def build(self, dtype, device, change=unchanged, **options):
        rng, width, g = np.random.default_rng(self.seed), self.width, ar.Graph("Blocks")

        def weight(name, *shape):
            array = (
                rng.normal(0, shape[-1] ** -0.5, shape) if shape[1:] else rng.normal(1, 0.1, shape)
            )
            return g.constant(name, change(name, array.astype("float32")).astype(dtype))

        def norm(x, name):
            if self.seed % 2:
                return ops.rms_norm(x, weight(f"{name}.weight", width))
            return ops.layer_norm(
                x, weight(f"{name}.weight", width), weight(f"{name}.bias", width) - 1
            )

        x = g.input("x", ("n", width), dtype)
        for layer in map("layers.{}".format, range(2 + self.seed % 2)):
            with g.scope("Attention"):
                h = norm(x, f"{layer}.norm")
                q, k, v = (
                    ops.linear(h, weight(f"{layer}.{n}.weight", width, width)) for n in "qkv"
                )
                mixed = ops.softmax(ops.linear(q, k) * width**-0.5) @ v
                x = x + ops.linear(mixed, weight(f"{layer}.o.weight", width, width))
            with g.scope("Mlp"):
                h = ops.linear(
                    norm(x, f"{layer}.mlp_norm"), weight(f"{layer}.up.weight", 96, width)
                )
                h = (ops.gelu, ops.silu, ops.tanh)[self.seed % 3](h)
                x = x + ops.linear(h, weight(f"{layer}.down.weight", width, 96))
        g.output("y", norm(x, "norm"))
        runner = ar.Runner(g, device, **options)
        return runner, lambda inputs: runner(x=inputs["x"].astype("float32").astype(dtype))


class Decoder:
    def __init__(self, model, steps=1, vocabulary=(300, 20000)):
        self.model, self.steps, self.vocabulary = model, steps, vocabulary

    def inputs(self, seed):
        return {"tokens": np.random.default_rng(seed).integers(*self.vocabulary, 3 + seed % 9)}

    def build(self, dtype, device, change=unchanged, **options):
        take = Weights.take

        def changed(weights, name, shape):
            array = take(weights, name, shape)
            return change(name, array).astype(array.dtype, copy=False)

        with mock.patch.object(Weights, "take", changed):
            decoder = ar.Decoder(self.model, dtype=dtype, device=device, **options)
        return decoder.runner, lambda inputs: list(decoder.steps(inputs["tokens"], self.steps))


class Encoder:
    """An ONNX model of float32, whose inputs are token ids, a mask and perhaps token types."""

    def __init__(self, path, vocabulary=(1000, 20000)):
        self.path, self.vocabulary = path, vocabulary

    @functools.cached_property
    def names(self):
        return [port.name for port in onnx.load(self.path).graph.input]

    def inputs(self, seed):
        ids = np.random.default_rng(seed).integers(*self.vocabulary, (2, 6 + seed % 11))
        mask = np.ones_like(ids)
        mask[1, -2:] = 0
        return dict(zip(self.names, (ids, mask, 0 * ids), strict=False))

    def build(self, dtype, device, change=unchanged, **options):
        model, dtype = onnx.load(self.path), np.dtype(dtype)
        code, largest = (
            onnx.helper.np_dtype_to_tensor_dtype(dtype),
            float(ml_dtypes.finfo(dtype).max),
        )
        attributes = [x for node in model.graph.node for x in node.attribute]
        for tensor in *model.graph.initializer, *(x.t for x in attributes):
            if tensor.data_type == onnx.TensorProto.FLOAT:
                array = change(tensor.name, numpy_helper.to_array(tensor))
                array = np.where(np.isinf(array), array, array.clip(-largest, largest))
                tensor.CopyFrom(numpy_helper.from_array(array.astype(dtype), tensor.name))
        for attribute in attributes:
            if (attribute.name, attribute.i) == ("to", onnx.TensorProto.FLOAT):
                attribute.i = code
        model.graph.output[0].type.tensor_type.elem_type = code
        # Older opsets have no bfloat16.
        model.opset_import[0].version = max(model.opset_import[0].version, 14)
        runner = ar.Runner(ar.from_onnx(model), device, **options)
        return runner, runner
