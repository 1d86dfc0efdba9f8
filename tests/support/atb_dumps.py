"""Dumps of ATB operators, for replay."""

import json

import ascend_runner as ar
import numpy as np
from atb_operators import CASES, Maker
from foreign import tree, write


def dumped(root, *operators):
    """Each is a name, parameters, inputs and outputs. Returns their paths."""
    folders = [f"0_Model/{n}_{operator[0]}Operation" for n, operator in enumerate(operators)]
    step = tree(root, {f: operator[2:] for f, operator in zip(folders, operators, strict=True)})
    for folder, (_, params, *_) in zip(folders, operators, strict=True):
        if params is not None:
            write(step / folder / "op_param.json", json.dumps(params).encode())
    return [f"0/{folder}" for folder in folders]


def made(name, dtype, **options):
    maker = Maker(dtype, **options)
    with np.errstate(all="ignore"):
        kind, params, inputs, outputs = CASES[name][0](maker)
        return kind, params, list(map(maker.stored, inputs)), list(map(maker.stored, outputs))


def verdicts(root):
    return [(operator.verdict, operator.reason) for operator in ar.replay(root).operators]


X = np.arange(64 * 48, dtype="float32").reshape(64, 48) + 1


Y = X[:4, :4].astype("float16")


NEGATE = {"elewiseType": 5}
