"""Converters of RNN, GRU and LSTM."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ... import ops
from ..._graph.value import Value
from ..._native import Error, UnsupportedError
from ...ops._operands import apply_many
from ...ops.shapes import length_of
from ..values import Constant
from .converters import CONVERTERS, choice

# Our name, and the default alpha and beta where it takes them.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": ("relu",), "tanh": ("tanh",), "sigmoid": ("sigmoid",), "affine": ("affine", 1, 0),
    "leakyrelu": ("leaky_relu", 0.01), "scaledtanh": ("scaled_tanh", 1, 1),
    "hardsigmoid": ("hard_sigmoid", 0.2, 0.5),
}  # fmt: skip


def _activations(names: Sequence[str], *numbers: Iterator[float]) -> Iterator[object]:
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name}")
        own, *defaults = _ACTIVATIONS[name.lower()]
        given = [next(source, default) for source, default in zip(numbers, defaults, strict=False)]
        yield {own: given if given[1:] else given[0]} if given else own


def _recurrent(cells: Sequence[str], usual: list[str]) -> Any:
    def convert(
        x: Value,
        weight: Value,
        recurrence: Value,
        bias: Value | None = None,
        counts: Value | None = None,
        hidden: Value | None = None,
        cell: Value | None = None,
        peepholes: Value | None = None,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        outputs: int,
    ) -> list[Value]:
        choice("direction", direction, "forward", "reverse", "bidirectional")
        directions = [False, True] if direction == "bidirectional" else [direction == "reverse"]
        if weight.shape[0] not in (len(directions), None):
            raise Error(f"given weights for {weight.shape[0]} directions, but it is {direction}")
        named = activations or usual * len(directions)
        functions = list(_activations(named, iter(activation_alpha), iter(activation_beta)))
        x = ops.swapaxes(x, 0, 1) if layout else x
        zero, results = Constant(x.graph, np.zeros((), x.dtype)), []
        for at, is_reversed in enumerate(directions):
            blank = [length_of(x, 1), length_of(recurrence, 2)]
            states = [
                ops.broadcast_to(zero, blank) if y is None else y[:, at] if layout else y[at]
                for y in (hidden, cell)[: 1 + (cells[0] == "lstm")]
            ]
            biases = (
                ops.broadcast_to(zero, [2 * length_of(weight, 1)]) if bias is None else bias[at]
            )
            further = [] if peepholes is None else [peepholes[at]]
            results.append(
                apply_many(
                    "Recurrent",
                    *(x, weight[at], recurrence[at], biases, *states, *further),
                    *([] if counts is None else [counts]),
                    cell=cells[bool(input_forget or linear_before_reset)],
                    activations=functions[at * len(usual) :][: len(usual)],
                    is_reversed=is_reversed,
                    clip=clip,
                    has_lengths=counts is not None,
                    has_peepholes=peepholes is not None,
                )
            )
        steps, *last = zip(*results, strict=True)
        y = ops.stack(steps, 1)
        ends = [ops.stack(own, layout) for own in last[: outputs - 1]]
        return [ops.transpose(y, [2, 0, 1, 3]) if layout else y, *ends]

    return convert


CONVERTERS.update(
    RNN=_recurrent(["rnn"], ["Tanh"]),
    GRU=_recurrent(["gru", "gru_linear_before_reset"], ["Sigmoid", "Tanh"]),
    LSTM=_recurrent(["lstm", "coupled_lstm"], ["Sigmoid", "Tanh", "Tanh"]),
)
