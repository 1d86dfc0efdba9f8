"""One output's verdict, gathered a part at a time."""

import itertools
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._arrays import Array, is_float
from . import tiles
from .expected import Part, limits, wide
from .pattern import Pattern
from .recorded import Recorded
from .tiles import Shape, Tiled

_APPROXIMATION_ULPS = 4
_CLOSE_ULPS = 4
"""A row this close to the exact one, for its largest value, is right whatever its bound is."""
_NEGLIGIBLE = 1 / 64
"""An error of less than this, for the tensor's mean size, hides no fault of a row."""


@dataclass(frozen=True, slots=True)
class ReplayedTensor:
    """One output. `docs/replay.md` defines the figures."""

    name: str
    verdict: str
    type: str
    error: float
    """The worst, as a multiple of what is allowed."""
    reason: str | None = None
    wrong_elements: int = 0
    where: str | None = None
    worst_index: list[int] | None = None
    worst_recorded: float | None = None
    worst_expected: float | None = None
    worst_allowed: float | None = None
    heat_map: dict[str, Any] | None = field(default=None, repr=False)
    pattern: str | None = None
    """`where`, with what was done to the values if that shows, such as a scale."""


def shapes_agree(given: Shape, expected: Shape) -> bool:
    """ATB merges and splits axes freely, but it swaps none and makes none of its own."""
    lengths = [[length for length in shape if length != 1] for shape in (given, expected)]
    if lengths[0] == lengths[1] or (0 in given and 0 in expected):
        return True
    own, theirs = ([1, *itertools.accumulate(x, operator.mul)] for x in lengths)
    if own[-1] != theirs[-1] or sorted(lengths[0]) == sorted(lengths[1]):
        return False
    cuts, shared = sorted({*own, *theirs}), {*own} & {*theirs}
    # `[batch, tokens, hidden]` may stand for `[all tokens, heads, head size]`.
    is_nested = len(shared) > 2 and all(b % a == 0 for a, b in itertools.pairwise(cuts))
    return len(shared) == min(len(own), len(theirs)) or is_nested


def _as_rows(x: Array) -> Array:
    return x.reshape(-1, next((length for length in reversed(x.shape) if length > 1), 1))


class Tally:
    def __init__(self, op: Recorded, name: str, actual: Tiled, grid: Shape) -> None:
        self._op, self._name, self._shape, self._actual = (
            op,
            name,
            actual.shape,
            actual.reshape(grid),
        )
        self._worst = 0.0
        self._pattern: Pattern | None = None
        self._worst_element: tuple[float, int, Any, Any, float] | None = None
        self._is_defined = not actual.size
        self._doubtful = 0.0
        """The largest error that only careless rounding explains."""
        self._carelessness = f"rounds large intermediate results to {op.dtype}"
        self._unbounded = 0.0
        """The largest error in a row whose bound would accept zeros."""
        self._sizes = 0.0

    def add(self, part: Part) -> None:
        is_exact = not part.ulps and part.also is None and part.slack is float
        if not is_exact or part.value.size <= tiles.TILE:
            return self._add(part)
        for box in self._op.boxes(part.value.shape):
            self._add(replace(part, box=tiles.within(part.box, box), value=part.value[box]))
        return None

    def _add(self, part: Part) -> None:
        self._op.run.check_stop()
        actual = np.asarray(self._actual[part.box])
        if actual.dtype == part.value.dtype and actual.tobytes() == part.value.tobytes():
            self._is_defined = True
            return
        error, allowed = self._errors(part, actual)
        # With no error, or no limit, the quotient may be NaN.
        usage = np.fmax(error / allowed, 0)
        worst = float(usage.max(initial=0))
        self._worst = max(self._worst, worst)
        self._is_defined = self._is_defined or bool(worst) or not np.isinf(allowed).all()
        if worst <= 1:
            return
        is_wrong = usage > 1
        if part.widest_slack:
            widest = self._errors(replace(part, slack=part.widest_slack), actual)[1]
            self._doubtful = max(self._doubtful, float(error[is_wrong].max()))
            self._carelessness = part.carelessness or self._carelessness
            is_wrong &= error > widest
        if is_wrong.any():
            self._note_wrong(part, actual, (usage, is_wrong, np.broadcast_to(allowed, usage.shape)))

    def allowed(self, part: Part) -> Any:
        """How far each element may be from the part's."""
        return self._errors(part, np.asarray(self._actual[part.box]))[1]

    def _errors(self, part: Part, actual: Array) -> tuple[Array, Any]:
        """Each element's error, and what is allowed."""
        if not is_float(actual.dtype) and not is_float(part.value.dtype):
            # Integers wrap, and an int64 is not exact as a float.
            value = part.value.astype(actual.dtype)
            error = np.where(actual == value, 0, np.maximum(abs(wide(actual) - value), 1))
            allowed = part.slack()
        elif part.ulps and is_float(actual.dtype):
            error, allowed = self._rounded_errors(part, actual)
        else:
            error, allowed = _distance(wide(actual), wide(part.value)), np.fmax(part.slack(), 0)
        if part.also and error.any():
            error = np.where(part.also(actual), 0, error)
        return error, allowed

    def _rounded_errors(self, part: Part, actual: Array) -> tuple[Array, Any]:
        given, value, slack = wide(actual), wide(part.value), np.fmax(part.slack(), 0)
        (eps, largest, tiny), sizes = limits(actual.dtype), np.abs(value)
        error = np.abs(given - value)
        # What is too large may become infinite, or saturate.
        if not sizes.max(initial=0) + error.max(initial=0) < largest:
            slack = np.fmax(slack - np.fmax(sizes - largest, 0), 0)
            error = _distance(given.clip(-largest, largest), value.clip(-largest, largest))
            sizes = np.fmax(sizes.clip(0, largest), 0)
        floor = max(tiny, limits(self._op.dtype)[2]) * max(1, part.ulps)
        allowed = sizes * (part.ulps * eps + _APPROXIMATION_ULPS * self._op.fine) + (slack + floor)
        self._sizes += float(sizes.sum())
        if sizes.size and (is_blind := _as_rows(allowed >= sizes).all(1)).any():
            errors, peaks = (_as_rows(x)[is_blind].max(1) for x in (error, sizes))
            is_far = (errors > _CLOSE_ULPS * eps * peaks + floor) & (peaks > 0)
            self._unbounded = max(self._unbounded, float(errors[is_far].max(initial=0)))
        return error, allowed

    def _note_wrong(self, part: Part, actual: Array, figures: tuple[Array, Array, Array]) -> None:
        usage, is_wrong, allowed = (np.reshape(x, -1) for x in figures)
        self._pattern = self._pattern or Pattern(self._shape)
        places = self._pattern.add(
            part.box, self._actual.shape, usage, is_wrong, (part.value, actual)
        )
        at = int(np.where(is_wrong, usage, 0).argmax())
        if self._worst_element is None or usage[at] > self._worst_element[0]:
            values = actual.flat[at].item(), part.value.flat[at].item()
            self._worst_element = usage[at], int(places[at]), *values, float(allowed[at])

    def _doubt(self) -> str | None:
        if not self._is_defined:
            return "for such inputs, its result is not defined"
        if self._doubtful:
            return (
                f"it is off by up to {self._doubtful:.2g}, which is a fault unless the kernel "
                f"{self._carelessness}"
            )
        if self._unbounded > _NEGLIGIBLE * self._sizes / max(self._actual.size, 1):
            return (
                f"it is off by up to {self._unbounded:.2g}, and for such inputs rounding could "
                "explain any result, even zeros"
            )
        return None

    def verdict(self) -> ReplayedTensor:
        described = f"{self._actual.dtype}{list(self._shape)}"
        if self._pattern is None or self._worst_element is None:
            verdict = "unchecked" if (doubt := self._doubt()) else "ok"
            return ReplayedTensor(self._name, verdict, described, self._worst, doubt)
        _, place, recorded, expected, allowed = self._worst_element
        count, where = self._pattern.count, self._pattern.where()
        index = [int(at) for at in np.unravel_index(place, self._shape)]
        reason = (
            f"{count:,} wrong in {described}: {where}; at {index} it is {recorded:.6g}, "
            f"expected {expected:.6g} within {allowed:.2g}"
        )
        return ReplayedTensor(
            *(self._name, "wrong", described, self._worst, reason, count, where),
            *(
                index,
                recorded,
                expected,
                allowed,
                self._pattern.heat_map(),
                self._pattern.describe(),
            ),
        )


def _distance(a: Array, b: Array) -> Array:
    """Equal infinities, and two NaN, are 0 apart."""
    distance: Array = np.abs(a - b)
    if not np.isnan(distance.max(initial=0)):
        return distance
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance))
