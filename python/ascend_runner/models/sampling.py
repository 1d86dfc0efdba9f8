"""Choosing the next token at random."""

import math
from numbers import Integral, Real

import numpy as np

from .._arrays import Array
from .._native import Error


class Sampler:
    """As in transformers, the temperature comes first, then top-k and then top-p."""

    def __init__(
        self, temperature: float = 0, top_k: int = 0, top_p: float = 1, seed: int | None = None
    ) -> None:
        checks = {
            "temperature": (
                temperature,
                isinstance(temperature, Real) and 0 <= temperature < math.inf,
                "a number of at least 0",
            ),
            "top_k": (
                top_k,
                isinstance(top_k, Integral) and top_k >= 0,
                "an integer of at least 0",
            ),
            "top_p": (
                top_p,
                isinstance(top_p, Real) and 0 < top_p <= 1,
                "a number above 0, and at most 1",
            ),
            "seed": (
                seed,
                seed is None or (isinstance(seed, Integral) and seed >= 0),
                "an integer of at least 0",
            ),
        }
        for name, (given, holds, expected) in checks.items():
            if not holds:
                raise Error(f"{name}: given {given!r}, expected {expected}")
        if not temperature and (top_k or top_p < 1):
            raise Error(
                "top_k and top_p need a temperature above 0; without one, the best token is taken"
            )
        self.is_greedy = not temperature
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._generator = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        wide = logits.astype("float64")
        best = np.arange(len(wide))
        if 0 < self._top_k < len(wide):
            best = np.flatnonzero(wide >= np.partition(wide, -self._top_k)[-self._top_k])
        if self._top_p < 1:
            best = best[np.argsort(-wide[best])]
        with np.errstate(over="ignore"):
            totals = np.cumsum(np.exp((wide[best] - wide.max()) / self._temperature))
        kept = totals[np.searchsorted(totals, self._top_p * totals[-1])]
        return int(best[np.searchsorted(totals, self._generator.random() * kept, "right")])
