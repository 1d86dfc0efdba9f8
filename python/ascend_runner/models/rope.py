"""The frequencies of rotary embeddings, and the ways to stretch them to longer texts."""

import math
from typing import Any

import numpy as np

from .._arrays import Array
from .._native import Error
from .fields import field

TYPES = ("default", "linear", "llama3", "dynamic", "yarn")
_TRAINED = "original_max_position_embeddings"


def settings(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 moved these into `rope_parameters`."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise Error(f"rope_scaling is {given!r}, expected an object")
    defaults = {key: raw.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    defaults |= {
        "rope_type": given.get("type", "default"),
        _TRAINED: raw.get("max_position_embeddings"),
    }
    # This key alone is stronger at the top level.
    return defaults | given | ({_TRAINED: raw[_TRAINED]} if raw.get(_TRAINED) else {})


class Rope:
    """In float32, as transformers has it: at long positions its rounding shows."""

    def __init__(self, given: dict[str, Any], size: int, positions: int) -> None:
        self.size, self._given, self._positions, kind = size, given, positions, given["rope_type"]
        self._base = field(given, "rope_theta", float, 10000.0)
        implied = positions / field(given, _TRAINED, int) if kind == "yarn" else None
        self._factor = 1.0 if kind == "default" else field(given, "factor", float, implied)
        self.is_dynamic: bool = kind == "dynamic"
        """Whether the frequencies depend on the text's length."""
        self.frequencies = self._plain(self._base)
        self.amplitude = 1.0
        """A factor on the cosines and sines."""
        self.sharpening = self._temperature(field(given, "mscale_all_dim", float, 0.0)) ** 2
        """A factor on the scores of latent attention."""
        # Configurations give the length before these two stretch it.
        self.max_positions = int(positions * (self._factor if kind in ("linear", "dynamic") else 1))
        if kind in ("linear", "llama3", "yarn"):
            kept = {"linear": float, "llama3": self._kept_by_llama3, "yarn": self._kept_by_yarn}[
                kind
            ]
            slowed = self.frequencies / self._factor
            self.frequencies = (slowed + kept() * (self.frequencies - slowed)).astype(np.float32)
        if kind == "yarn":
            own, every = (field(given, key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
            usual = (
                self._temperature(own) / self._temperature(every)
                if own and every
                else self._temperature(1)
            )
            self.amplitude = field(given, "attention_factor", float, usual)
            self.max_positions = max(positions, int(field(given, _TRAINED, int) * self._factor))

    def at_length(self, length: int) -> Array:
        growth = self._factor * max(length / self._positions, 1) - (self._factor - 1)
        return self._plain(self._base * growth ** (self.size / max(self.size - 2, 1)))

    def _plain(self, base: float) -> Array:
        frequencies: Array = 1 / np.float32(base) ** (
            np.arange(0, self.size, 2, dtype=np.float32) / self.size
        )
        return frequencies

    def _temperature(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self._factor, 1))

    def _kept_by_llama3(self) -> Any:
        """It keeps the waves that turn often within the trained length, and slows the others."""
        low, high = (field(self._given, f"{end}_freq_factor", float) for end in ("low", "high"))
        turns = self.frequencies * field(self._given, _TRAINED, int) / (2 * math.pi)
        return np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low

    def _kept_by_yarn(self) -> Any:
        """The same idea, but it blends by a wave's place and not by its turns."""

        def place(key: str, usual: float) -> float:
            turns = field(self._given, key, float, 0.0) or usual
            wavelengths = field(self._given, _TRAINED, int) / (2 * math.pi * turns)
            return self.size / 2 * math.log(wavelengths) / (math.log(self._base) or 1)

        first, last = place("beta_fast", 32), place("beta_slow", 1)
        if field(self._given, "truncate", bool, True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.size - 1)
        return 1 - np.clip((np.arange(self.size // 2) - first) / (last - first or 0.001), 0, 1)
