"""A model's `config.json`: what we implement of it, and a refusal of everything else."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._native import Error, UnsupportedError
from . import rope
from .families import FAMILIES, Family
from .fields import field
from .files import ModelFiles, read_json

_EXPERT_COUNTS = "n_routed_experts", "num_local_experts", "num_experts"

# Keys that change the maths, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_mrope": (False,),
    "use_qk_norm": (False,),
    "moe_layer_freq": (1,),
    "topk_method": ("greedy",),
    "scoring_func": (),
    "embedding_multiplier": (1,),
    "logits_scaling": (1,),
    "residual_multiplier": (1,),
    **dict.fromkeys(
        ["attention_multiplier", "attn_logit_softcapping", "final_logit_softcapping"], ()
    ),
    **dict.fromkeys(
        ["dual_chunk_attention_config", "index_topk", "llama_4_scaling_beta", "swiglu_limit"], ()
    ),
    **dict.fromkeys(["quantization", "quantization_config", "quantize", *_EXPERT_COUNTS], ()),
}


@dataclass(frozen=True)
class Latent:
    """Attention whose cache holds one compressed vector for all heads."""

    query_rank: int
    """0 if queries are not compressed."""
    rank: int
    unrotated_size: int
    value_size: int


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    shared: int
    layers: frozenset[int]
    routing: dict[str, Any]
    """The parameters of the operator that chooses."""


@dataclass(frozen=True)
class Config:
    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    rope: rope.Rope
    rotates_neighbours: bool
    norms_queries_and_keys: bool
    latent: Latent | None
    experts: Experts | None
    biased: frozenset[str]
    """The projections that have a bias."""
    tied_embeddings: bool
    windows: list[int | None]
    """For each layer, how many positions a token sees."""
    float8_block: tuple[int, int] | None
    end_tokens: frozenset[int]

    @staticmethod
    def read(files: ModelFiles, layers: int | None = None) -> Config:
        """With `layers`, of only that many."""
        given = read_json(files.path("config.json"))
        try:
            family = _family(given)
            raw = family.defaults | given
            _refuse_unimplemented(raw, family, files.slim_description is not None)
            return _parse(raw, family, layers, files.settings("generation_config.json"))
        except Error as error:
            raise type(error)(f"config.json of {files.name}: {error}") from None

    @property
    def block_size(self) -> int:
        """Positions in a block of the KV cache. The NPU's kernel for prompts reads blocks of 128 in
        place. For small models, such blocks would only fill dumps with padding."""
        return 128 if self.head_size >= 128 else 16

    def check_length(self, positions: int) -> None:
        if positions > self.rope.max_positions:
            raise Error(
                f"the prompt and the new tokens need {positions} positions, but the model's "
                f"max_position_embeddings is {self.rope.max_positions}"
            )


def _family(raw: dict[str, Any]) -> Family:
    if not isinstance(name := raw.get("model_type"), str) or name not in FAMILIES:
        raise UnsupportedError(
            f"not implemented: model_type={name!r} (we have {', '.join(FAMILIES)})"
        )
    return FAMILIES[name]


def _float8_block(raw: dict[str, Any]) -> tuple[int, int] | None:
    given = raw.get("quantization_config")
    if not isinstance(given, dict) or given.get("quant_method") != "fp8":
        return None
    block, usual = given.get("weight_block_size"), {"fmt": "e4m3", "activation_scheme": "dynamic"}
    is_pair = isinstance(block, list) and [type(x) is int and x > 0 for x in block] == [True] * 2
    is_usual = all(given.get(key, value) == value for key, value in usual.items())
    return (block[0], block[1]) if block and is_pair and is_usual else None


def _refuse_unimplemented(raw: dict[str, Any], family: Family, is_slim: bool) -> None:
    rotation, understood = rope.settings(raw), set(family.defaults) - {"topk_method"}
    understood |= {*_EXPERT_COUNTS} if family.scores else set()
    understood |= {"quantization_config", "quantize"} if is_slim or _float8_block(raw) else set()
    neutral = _NEUTRAL | {"scoring_func": (family.scores,)}
    if family.scores == "sigmoid":
        neutral["topk_method"] = ("noaux_tc",)
    elif family.has_latent_attention:
        # transformers ignores `norm_topk_prob` here, and DeepSeek's own code does not.
        neutral |= {"topk_method": ("greedy", "group_limited_greedy"), "norm_topk_prob": (False,)}
    found = {
        f"{key}={source[key]!r}"[:200]: None
        for source in (raw, rotation)
        for key, values in neutral.items()
        if key not in understood and source.get(key) is not None and source[key] not in values
    }
    if rotation["rope_type"] not in rope.TYPES:
        found[
            f"rope_scaling of type {rotation['rope_type']!r} (we have {', '.join(rope.TYPES)})"
        ] = None
    if "mrope_section" in rotation or "full_attention" in rotation:
        found[f"rope_scaling={raw.get('rope_scaling') or raw['rope_parameters']!r}"] = None
    if found:
        raise UnsupportedError(f"not implemented: {'; '.join(found)}")


def _listed(raw: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(given := raw.get(key) or [], list):
        raise Error(f"{key} is {given!r}, expected a list")
    return given


def _windows(raw: dict[str, Any], family: Family, layers: int) -> list[int | None]:
    is_used = family.windows == "all" or (
        family.windows != "none" and raw.get("use_sliding_window")
    )
    size = (
        field(raw, "sliding_window", int) if is_used and raw["sliding_window"] is not None else None
    )
    kinds = _listed(raw, "layer_types")
    if other := [kind for kind in kinds if kind not in ("full_attention", "sliding_attention")]:
        raise UnsupportedError(f"not implemented: layer_types with {other[0]!r}")
    if family.windows != "by layer" or size is None:
        return [size] * layers
    if not kinds:
        return [
            size if at >= field(raw, "max_window_layers", int, 0) else None for at in range(layers)
        ]
    if len(kinds) < layers:
        raise Error(f"layer_types has {len(kinds)} items, expected {layers}")
    return [size if kind == "sliding_attention" else None for kind in kinds[:layers]]


def _experts(raw: dict[str, Any], family: Family, layers: int) -> Experts | None:
    key = next((key for key in _EXPERT_COUNTS if key in raw), "num_experts")
    if not family.scores or raw.get(key) == 0:
        return None
    first, step = (
        field(raw, "first_k_dense_replace", int, 0),
        field(raw, "decoder_sparse_step", int, 1),
    )
    dense, is_sigmoid = _listed(raw, "mlp_only_layers"), family.scores == "sigmoid"
    has_groups = is_sigmoid or raw.get("topk_method") == "group_limited_greedy"
    return Experts(
        count=field(raw, key, int),
        width=field(raw, "moe_intermediate_size", int, field(raw, "intermediate_size", int)),
        shared=field(raw, "n_shared_experts", int, 0),
        layers=frozenset(
            at for at in range(first, layers) if (at + 1) % step == 0 and at not in dense
        ),
        routing={
            "count": field(raw, "num_experts_per_tok", int),
            "is_sigmoid": is_sigmoid,
            "has_bias": is_sigmoid,
            "groups": field(raw, "n_group", int, 1) if has_groups else 1,
            "kept_groups": field(raw, "topk_group", int, 1) if has_groups else 1,
            "summed": 2 if is_sigmoid else 1,
            "normalizes": field(raw, "norm_topk_prob", bool, False),
            "scale": field(raw, "routed_scaling_factor", float, 1.0),
        },
    )


def _latent(raw: dict[str, Any]) -> Latent:
    sizes = (field(raw, key, int) for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    return Latent(field(raw, "q_lora_rank", int, 0), *sizes)


def _end_tokens(raw: dict[str, Any], generation: dict[str, Any]) -> frozenset[int]:
    given = generation.get("eos_token_id", raw.get("eos_token_id"))
    tokens = [] if given is None else given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in tokens):
        raise Error(f"eos_token_id is {given!r}, expected a token id or a list of them")
    return frozenset(tokens)


def _parse(
    raw: dict[str, Any], family: Family, layers: int | None, generation: dict[str, Any]
) -> Config:
    hidden_size, heads = field(raw, "hidden_size", int), field(raw, "num_attention_heads", int)
    stored, rotation = field(raw, "num_hidden_layers", int), rope.settings(raw)
    if stored > 4096:
        raise UnsupportedError(f"num_hidden_layers is {stored}, expected at most 4096")
    if (
        not isinstance(layers := stored if layers is None else layers, int)
        or not 0 < layers <= stored
    ):
        raise Error(f"layers: given {layers!r}, expected 1 to its num_hidden_layers of {stored}")
    latent = _latent(raw) if family.has_latent_attention else None
    head_size = (
        field(raw, "qk_rope_head_dim", int)
        if latent
        else field(raw, "head_dim", int, hidden_size // heads)
    )
    rotated = int(head_size * field(rotation, "partial_rotary_factor", float, 1.0))
    if rotated % 2 or not 0 < rotated <= head_size <= 1024:
        raise UnsupportedError(
            f"head_dim is {head_size}, of which {rotated} rotate, "
            "expected an even number up to 1024"
        )
    biased = (
        names for key, names in family.biases.items() if not key or field(raw, key, bool, False)
    )
    positions = field(
        raw, "max_position_embeddings", int, family.defaults["max_position_embeddings"]
    )
    return Config(
        family=family,
        vocab_size=field(raw, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=field(raw, "intermediate_size", int),
        layers=layers,
        heads=heads,
        kv_heads=field(raw, "num_key_value_heads", int, heads),
        head_size=head_size,
        eps=field(raw, "rms_norm_eps", float, family.defaults["rms_norm_eps"]),
        rope=rope.Rope(rotation, rotated, positions),
        rotates_neighbours=field(raw, "rope_interleave", bool, False)
        if "rope_interleave" in family.defaults
        else family.rotates_neighbours,
        norms_queries_and_keys=family.norms_queries_and_keys
        or field(raw, "use_qk_norm", bool, False),
        latent=latent,
        experts=_experts(raw, family, layers),
        biased=frozenset(name for names in biased for name in names),
        tied_embeddings=field(raw, "tie_word_embeddings", bool, False),
        windows=_windows(raw, family, layers),
        float8_block=_float8_block(raw),
        end_tokens=_end_tokens(raw, generation),
    )
