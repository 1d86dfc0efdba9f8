"""Plants one seeded fault in a run, and says which cause `compare` should name."""

import csv
import math
import os
import random
import shutil
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import ascend_runner as ar
import ml_dtypes
import numpy as np
from ascend_runner import ops
from subjects import unchanged

SIZES = 4, 4, 8, 30, 1000
"""Multiples of the bound."""


class Planted(NamedTuple):
    kind: str
    op: str
    name: str | None
    how: str

    def is_at(self, cause):
        return ids_of(cause.op) == ids_of(self.op)

    def is_named_by(self, cause):
        return self.is_at(cause) and cause.kind == self.kind and self.name in (None, cause.name)


def ids_of(path):
    """Below the graph, whose number is that of its runner."""
    return [folder.partition("_")[0] for folder in path.partition("/")[2].split("/")[1:]]


def file_of(tensor):
    return tensor.stored._record.path


def overwrite(tensor, array):
    """In place, so that every link to the file changes."""
    with file_of(tensor).open("r+b") as file:
        file.seek(-array.nbytes, os.SEEK_END)
        file.write(array.tobytes())


class Run:
    """A target run of a subject, into which one fault is planted."""

    def __init__(self, subject, inputs, dtype, device, path, seed):
        self.subject, self.inputs, self.dtype, self.device = subject, inputs, dtype, device
        self.path, self.random, self.rng = path, random.Random(seed), np.random.default_rng(seed)
        self.eps, self.size = float(ml_dtypes.finfo(dtype).eps), self.random.choice(SIZES)

    def dump(self, change=unchanged, edit=None, building=None):
        with building or nullcontext():
            self.runner, run = self.subject.build(self.dtype, self.device, change)
        if edit:
            edit(self.runner)
        with ar.dump(self.path):
            run(self.inputs)
        return ar.open_dump(self.path)

    @staticmethod
    def reader(dump, name):
        return next((op, x) for op in dump for x in op.tensors if x.source_name == name)

    def spoiled(self, array, size):
        """In one of several patterns, by `size` of each value."""
        x = array.astype("float64")
        rows, how = x.reshape(-1, x.shape[-1]), self.random.choice(["all", "row", "tail", "one"])
        if how == "one":
            x.flat[self.random.choice(np.argsort(-abs(x), None)[: max(x.size // 4, 1)])] *= 1 + size
        else:
            row = self.random.randrange(len(rows))
            rows[{"all": np.s_[:], "row": np.s_[row], "tail": np.s_[:, -8:]}[how]] *= 1 + size
        return x, how

    def weight(self, golden):
        tensors = (x for op in golden for x in op.tensors if x.source_name and not x.is_output)
        names = {
            x.source_name
            for x in tensors
            if "float" in x.stored.dtype
            and "cache" not in x.source_name
            and "rope" not in x.source_name
        } - {*self.inputs}
        chosen, how = self.random.choice(sorted(names)), []

        def change(name, array):
            if name != chosen:
                return array
            if self.size == SIZES[-1] and array.shape == array.shape[:1] * 2:
                how.append("transposed")
                return array.T.copy()
            x, pattern = self.spoiled(array, -1 if self.size == SIZES[-1] else self.size * self.eps)
            how.append(pattern)
            return x.astype("float32")

        return Planted("weight", self.reader(self.dump(change), chosen)[0].path, chosen, *how[:1])

    def input(self, _):
        name, given = next(iter(self.inputs.items()))
        if given.dtype.kind == "f":
            changed, how = self.spoiled(given, min(self.size * self.eps, 1))
        else:
            changed, how = given.copy(), "a token"
            changed.flat[self.random.randrange(given.size)] += 1
        self.inputs = {**self.inputs, name: changed}
        return Planted("input", self.reader(self.dump(), name)[0].path, name, how)

    def parameter(self, _):
        def edit(runner):
            self.node = self.random.choice([x for x in runner.nodes if "eps" in x.params])
            runner.set_params(
                self.node, eps=self.node.params["eps"] * self.random.choice([0.1, 10, 1000])
            )

        self.dump(edit=edit)
        return Planted("parameter", f"0/{self.node.path}", None, "epsilon")

    def operator(self, _):
        """Only its recorded output is wrong, as if later operators hid the fault."""
        dump = self.dump()
        operators = [x for x in dump if x.step == 0 and "float" in x.outputs[0].dtype]
        operators = [
            x for x in operators if x.outputs[0].shape and abs(x.outputs[0].array).max() < 1e4
        ]
        op = self.random.choice(
            [x for x in operators if x.outputs[0].array.any() and "Cache" not in x.type]
        )
        tensor = next(x for x in op.tensors if x.is_output)
        right, folder = tensor.stored.array, file_of(tensor).parents[1]
        wrong, how = self.spoiled(right, 1)
        change, size = wrong - right.astype("float64"), 1.0
        # The bound is what replay allows, so the fault is scaled by what replay says of it.
        for _ in range(3):
            overwrite(tensor, (right + change * size).astype(right.dtype))
            error = ar.replay(folder).operators[0].outputs[0].error
            size = (
                min(size * self.size / error, 1)
                if 0 < error < math.inf
                else max(size, self.size * self.eps)
                if error == 0
                else min(self.size * self.eps, 1)
            )
        overwrite(
            tensor,
            (right + change * max(size, self.size * self.eps if self.size < 100 else 0)).astype(
                right.dtype
            ),
        )
        return Planted("operator", op.path, tensor.name, how)

    def kernel(self, golden):
        """A product's result is wrong, and all after it follow from that."""
        products = [x for x in golden if x.type == "LinearOperation" and x.step == 0]
        names = [x.tensors[1].source_name for x in products]
        chosen = self.random.choice([x for x in names if x and "embed" not in x and len(x) > 1])
        kept, factor = [], 1 + min(4 * self.size * self.eps, 1)

        def change(name, array):
            kept.extend([array] * (name == chosen))
            return array.astype("float32") * np.float32(factor) if name == chosen else array

        op, weight = self.reader(self.dump(change), chosen)
        overwrite(weight, kept[0].astype(self.dtype))
        return Planted("operator", op.path, None, "a scale, with consequences")

    def structure(self, _):
        """A residual sum gets an extra operator before it, or reads the wrong tensor."""
        apply, made, how = ar.Graph._apply, [], self.random.choice(["inserted", "rewired"])
        sums = iter(range(self.random.randrange(3), -1000, -1))

        def changed(graph, op, inputs, *rest, **params):
            is_sum = params.get("function") == "add" and inputs[0].dtype == self.dtype
            is_residual = (
                is_sum
                and all(x.ndim > 1 and x.shape[-1] != 1 and x._node is not None for x in inputs)
                and inputs[0].ndim < 4
            )
            if not is_residual or next(sums):
                return apply(graph, op, inputs, *rest, **params)
            first, second = inputs
            pair = [first, ops.absolute(second)] if how == "inserted" else [second, second]
            results = apply(graph, op, pair, *rest, **params)
            made.append(pair[1] if how == "inserted" else results[0])
            return results

        dump = self.dump(building=mock.patch.object(ar.Graph, "_apply", changed))
        path = self.runner._nodes()[made[0]._node][2]
        fused = (
            x.path
            for x in dump
            if any(
                ids_of(f"0/{m}") == ids_of(f"0/{path}") for m in (x.params or {}).get("fused", ())
            )
        )
        return Planted("structure", next(fused, f"0/{path}"), None, how)


def precision(path, dtype, device, seed):
    """Writes both dumps of a graph that is right, and that the dtype ruins."""
    rng, overflows = np.random.default_rng(seed), dtype == "float16" and seed % 2
    x, w = rng.standard_normal((8, 32)), rng.normal(0, 32**-0.5, (32, 32))
    for side, own, on in ("golden", "float32", "cpu"), ("target", dtype, device):
        g = ar.Graph("Ruined")
        h = ops.linear(g.input("x", x.shape, own), g.constant("w", w.astype("float32").astype(own)))
        if overflows:
            blamed = ops.square(h * (300 + seed % 100))
            h = h * ops.rsqrt(ops.mean(blamed, -1, keepdims=True))
        else:
            h = blamed = (h + 8000) - 8000
        g.output("y", ops.tanh(h))
        runner = ar.Runner(g, on)
        with ar.dump(path / side):
            runner(x=x.astype("float32").astype(own))
    how = "an overflow" if overflows else "cancellation"
    return Planted("precision", f"0/{runner._nodes()[blamed._node][2]}", None, how)


def outputs_alone(dump, path):
    shutil.copytree(
        dump, path, ignore=shutil.ignore_patterns("before", "*.csv"), copy_function=os.link
    )
    return path


def statistics_alone(dump, path):
    """The figures are taken anew, since a fault may have been planted in a file."""
    shutil.copytree(dump, path, ignore=shutil.ignore_patterns("before", "after"))
    opened = ar.open_dump(dump)
    figures = dict(zip(map(file_of, opened.tensors), opened.statistics(), strict=True))
    for index in path.rglob("statistic.csv"):
        with index.open(newline="") as file:
            header, *rows = csv.reader(file)
        for row in rows:
            own = figures[(dump / row[-1]).resolve()]
            row[-5:] = *(f"{x or 0:.6f}" for x in (own.max, own.min, own.mean, own.norm)), "N/A"
        with index.open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])
    return path
