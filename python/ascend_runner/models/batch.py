"""The runs of one request: its prompts in chunks, and then one token of each sequence at a time."""

import threading

import numpy as np

from .._arrays import Array
from .._native import Binding, Plan, Tensor, tensor
from .._run.runner import Runner
from .config import Config

PROMPT_CHUNK = 512
"""The most prompt tokens in one run, which bounds the workspace."""


class Batch:
    def __init__(
        self, runner: Runner, lock: threading.Lock, config: Config, lengths: list[int]
    ) -> None:
        """`lengths` are how many positions each sequence will come to."""
        self._runner, self._lock, self._rope = runner, lock, config.rope
        counts = -(-np.array(lengths) // config.block_size)
        starts = (np.cumsum(counts) - counts)[:, None]
        self._table = (starts + np.minimum(np.arange(counts.max()), counts[:, None] - 1)).astype(
            "int32"
        )
        shapes = {
            name: ((counts.sum(), *x.shape[1:]), x.dtype) for name, x in runner.variables.items()
        }
        self._caches = {name: tensor(np.zeros(*x), runner.device) for name, x in shapes.items()}
        self._step: tuple[Binding, dict[str, Tensor]] | None = None

    def _inputs(self, tokens: Array, positions: Array, lengths: Array) -> dict[str, Array]:
        """Those that change at each step. `lengths` are each token's sequence's, so far."""
        inputs = {"tokens": tokens.astype("int32"), "positions": positions.astype("int32")}
        if self._rope.is_dynamic:
            distinct, places = np.unique(lengths, return_inverse=True)
            inputs["rope_frequencies"] = np.stack([*map(self._rope.at_length, distinct.tolist())])[
                places
            ]
        return inputs

    def _bound(
        self, inputs: dict[str, Array], sequences: Array, last: Array
    ) -> tuple[Binding, dict[str, Tensor], Plan]:
        inputs = inputs | {
            "block_table": self._table[sequences if np.ptp(sequences) else sequences[:1]],
            "last_tokens": last.astype("int32"),
        }
        tensors = {name: tensor(x, self._runner.device) for name, x in inputs.items()}
        # A binding keeps the caches that it was made with, so requests can interleave.
        with self._lock:
            for name, cache in self._caches.items():
                self._runner.set_variable(name, cache)
            plan = self._runner.setup(tensors)
            return plan.bind(tensors), tensors, plan

    def plan(self, count: int) -> Plan:
        zeros = np.zeros(count, int)
        return self._bound(self._inputs(zeros, zeros, zeros), zeros, zeros[:1])[2]

    def start(self, prompts: list[Array]) -> dict[str, Tensor]:
        """The last run has every prompt's last token, and so gives all the logits."""
        lengths = np.array([len(x) for x in prompts])
        sequences = np.arange(len(prompts)).repeat(lengths)
        tokens, positions = np.concatenate(prompts), np.concatenate([*map(np.arange, lengths)])
        is_last = positions == lengths[sequences] - 1
        order = np.argsort(is_last, kind="stable")
        cuts = range(PROMPT_CHUNK, len(order) - len(prompts) + 1, PROMPT_CHUNK)
        for chunk in map(np.sort, np.split(order, cuts)):
            last = (
                np.flatnonzero(is_last[chunk])
                if is_last[chunk].any()
                else np.array([len(chunk) - 1])
            )
            inputs = self._inputs(tokens[chunk], positions[chunk], lengths[sequences[chunk]])
            outputs: dict[str, Tensor] = self._bound(inputs, sequences[chunk], last)[0].execute()
        return outputs

    def step(self, tokens: Array, positions: Array) -> dict[str, Tensor]:
        inputs = self._inputs(tokens, positions, positions + 1)
        if self._step is None:
            self._step = self._bound(inputs, *[np.arange(len(tokens))] * 2)[:2]
        else:
            for name, x in inputs.items():
                self._step[1][name].copy_from(x)
        outputs: dict[str, Tensor] = self._step[0].execute()
        return outputs
