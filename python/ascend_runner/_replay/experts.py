"""Choosing experts, and combining their results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import Array
from .expected import Part, Unchecked, wide
from .recorded import Recorded
from .tiles import spans


def _kth(x: Array, k: int) -> Any:
    """The k-th largest of each row, counting from 1."""
    return np.sort(x, -1)[..., -k, None] if k <= x.shape[-1] else -np.inf


@dataclass(frozen=True)
class Routing:
    """The best `count` experts, from the best `kept_groups` of `groups`."""

    count: int
    groups: int = 1
    kept_groups: int = 1
    summed: int = 1
    """A group's score is the sum of this many of its best."""

    def choices(self, scores: Array, margin: Any, recorded: Array) -> Array:
        """The recorded ones, in each row where errors of `margin` could make them the best."""
        rows, experts = scores.shape
        if recorded.shape != (rows, self.count) or not 0 < self.count <= experts:
            raise Unchecked(
                f"its choices are {list(recorded.shape)}, expected {[rows, self.count]}"
            )
        grouped = scores.reshape(rows, self.groups, experts // self.groups)
        ranks = np.sort(grouped, -1)[..., -self.summed :].sum(-1)

        def among(is_kept: Array) -> Array:
            return np.where(is_kept[..., None], grouped, -np.inf).reshape(scores.shape)

        last, gap = _kth(ranks, self.kept_groups), 2 * self.summed * margin
        best = np.argsort(-among(ranks >= last), -1, kind="stable")[:, : self.count]
        least = _kth(among(ranks > _kth(ranks, self.kept_groups + 1) + gap), self.count)
        own = np.take_along_axis(among(ranks >= last - gap), recorded.clip(0, experts - 1), -1)
        is_good = (recorded >= 0) & (recorded < experts) & (own > -np.inf)
        is_good &= own >= least - 2 * margin
        are_distinct = np.diff(np.sort(recorded, -1)).all(-1, keepdims=True)
        return np.where(is_good.all(-1, keepdims=True) & are_distinct, recorded, best)


def combined(op: Recorded, results: Array, places: Array, weights: Array) -> Iterator[Part]:
    """Each token's sum of the `results` at its `places`, by its `weights`."""
    for rows in spans(len(places), op.tile_size() // max(results.shape[1] * places.shape[1], 1)):
        op.run.check_stop()
        terms = wide(results[places[rows]]) * wide(weights[rows])[..., None]
        slack = op.eps * abs(terms).sum(1)
        yield Part((rows, slice(0, results.shape[1])), terms.sum(1), 1, slack.copy)
