"""A model's `config.json`: what we implement of it, and a refusal of everything else."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from .._arrays import Array
from .._native import Error, UnsupportedError
from .files import ModelFiles, read_json

T = TypeVar("T", int, float, bool)

MODEL_TYPES = ("llama", "mistral", "qwen2")
ROPE_TYPES = ("default", "linear", "llama3")
_TRAINED = "original_max_position_embeddings"

# Keys that change the maths, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_mrope": (False,),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "logits_scaling": (1,),
    "num_experts": (),
    "num_local_experts": (),
    "quantization": (),
    "quantization_config": (),
    "residual_multiplier": (1,),
}


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    inverse_frequencies: Array
    biased: frozenset[str]
    """The projections that have a bias."""
    tied_embeddings: bool
    max_positions: int
    sliding_window: int | None
    end_tokens: frozenset[int]

    @staticmethod
    def read(files: ModelFiles) -> Config:
        path = files.path("config.json")
        raw = read_json(path)
        try:
            _refuse_unimplemented(raw)
            return _parse(raw, files.settings("generation_config.json"))
        except Error as error:
            raise type(error)(f"config.json of {files.name}: {error}") from None

    def check_length(self, positions: int) -> None:
        if positions > self.max_positions:
            raise Error(
                f"the prompt and the new tokens need {positions} positions, but the model's "
                f"max_position_embeddings is {self.max_positions}"
            )
        if self.sliding_window is not None and positions > self.sliding_window:
            raise UnsupportedError(
                f"the prompt and the new tokens need {positions} positions, and attention past the "
                f"model's sliding_window of {self.sliding_window} is not implemented"
            )


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 moved these settings into `rope_parameters`."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise Error(f"rope_scaling is {given!r}, expected an object")
    defaults = {
        "rope_theta": raw.get("rope_theta"),
        "rope_type": given.get("type", "default"),
        _TRAINED: raw.get("max_position_embeddings"),
    }
    # This key alone is stronger at the top level.
    return defaults | given | ({_TRAINED: raw[_TRAINED]} if raw.get(_TRAINED) else {})


def _refuse_unimplemented(raw: dict[str, Any]) -> None:
    rope = _rope(raw)
    found = [
        f"{key}={source[key]!r}"
        for source in (raw, rope)
        for key, neutral in _NEUTRAL.items()
        if source.get(key) is not None and source[key] not in neutral
    ]
    if raw.get("model_type") not in MODEL_TYPES:
        found.insert(0, f"model_type={raw.get('model_type')!r} (we have {', '.join(MODEL_TYPES)})")
    if rope["rope_type"] not in ROPE_TYPES:
        found.append(
            f"rope_scaling of type {rope['rope_type']!r} (we have {', '.join(ROPE_TYPES)})"
        )
    if "mrope_section" in rope or "full_attention" in rope:
        found.append(f"rope_scaling={raw.get('rope_scaling') or raw['rope_parameters']!r}")
    if found:
        raise UnsupportedError(f"not implemented: {'; '.join(found)}")


def _field(raw: dict[str, Any], key: str, kind: type[T], default: T | None = None) -> T:
    value: Any = default if raw.get(key) is None else raw[key]
    if kind is bool and isinstance(value, bool):
        return kind(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is not bool and is_number and 0 < value < 2**63 and kind(value) == value:
        return kind(value)
    expected = {bool: "true or false", int: "a positive integer", float: "a positive number"}[kind]
    raise Error(f"{key} is {'missing' if value is None else repr(value)}, expected {expected}")


def _inverse_frequencies(rope: dict[str, Any], head_size: int) -> Array:
    """In float32, as transformers has them: at long positions their rounding shows."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    frequencies: Array = 1 / np.float32(_field(rope, "rope_theta", float, 10000.0)) ** exponents
    if rope["rope_type"] == "default":
        return frequencies
    slowed = frequencies / _field(rope, "factor", float)
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 keeps the waves that turn often within the trained length, and slows the others.
    low, high = (_field(rope, f"{end}_freq_factor", float) for end in ("low", "high"))
    turns = frequencies * _field(rope, _TRAINED, int) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    blended: Array = (slowed + kept * (frequencies - slowed)).astype(np.float32)
    return blended


def _biased(raw: dict[str, Any]) -> frozenset[str]:
    groups = {
        "attention_bias": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "mlp_bias": ["gate_proj", "up_proj", "down_proj"],
    }
    if raw["model_type"] == "qwen2":
        return frozenset(groups["attention_bias"][:3])
    return frozenset(
        name for key, names in groups.items() if _field(raw, key, bool, False) for name in names
    )


def _sliding_window(raw: dict[str, Any]) -> int | None:
    is_used = raw["model_type"] == "mistral" or raw.get("use_sliding_window")
    # A missing key means transformers' default, and null means no window.
    has_window = is_used and raw.get("sliding_window", True) is not None
    return _field(raw, "sliding_window", int, 4096) if has_window else None


def _end_tokens(raw: dict[str, Any], generation: dict[str, Any]) -> frozenset[int]:
    given = generation.get("eos_token_id", raw.get("eos_token_id"))
    tokens = [] if given is None else given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in tokens):
        raise Error(f"eos_token_id is {given!r}, expected a token id or a list of them")
    return frozenset(tokens)


def _parse(raw: dict[str, Any], generation: dict[str, Any]) -> Config:
    hidden_size, heads = _field(raw, "hidden_size", int), _field(raw, "num_attention_heads", int)
    head_size = _field(raw, "head_dim", int, hidden_size // heads)
    if head_size % 2 or head_size > 1024:
        raise UnsupportedError(f"head_dim is {head_size}, expected an even number up to 1024")
    default_positions = {"llama": 2048, "mistral": 131072, "qwen2": 32768}[raw["model_type"]]
    rope = _rope(raw)
    # Linear scaling stretches the trained length, and configurations give the one before it.
    stretch = _field(rope, "factor", float) if rope["rope_type"] == "linear" else 1
    return Config(
        vocab_size=_field(raw, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=_field(raw, "intermediate_size", int),
        layers=_field(raw, "num_hidden_layers", int),
        heads=heads,
        kv_heads=_field(raw, "num_key_value_heads", int, heads),
        head_size=head_size,
        eps=_field(raw, "rms_norm_eps", float, 1e-6),
        inverse_frequencies=_inverse_frequencies(rope, head_size),
        biased=_biased(raw),
        tied_embeddings=_field(raw, "tie_word_embeddings", bool, False),
        max_positions=int(_field(raw, "max_position_embeddings", int, default_positions) * stretch),
        sliding_window=_sliding_window(raw),
        end_tokens=_end_tokens(raw, generation),
    )
