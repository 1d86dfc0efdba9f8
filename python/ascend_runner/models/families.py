"""How the families of models differ. All else is shared."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

QKV = "q_proj", "k_proj", "v_proj"


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any] = field(default_factory=dict)
    """transformers' values for the keys that a `config.json` leaves out."""
    biases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The projections to which a key gives a bias. The empty key is always true."""
    norms_queries_and_keys: bool = False
    norms_results: bool = False
    """Whether attention and the feed-forward part each end with a norm too."""
    has_joined_gate: bool = False
    has_latent_attention: bool = False
    rotates_neighbours: bool = False
    windows: Literal["none", "all", "all if used", "by layer"] = "none"
    scores: Literal["softmax", "sigmoid"] | None = None
    """How it scores experts, if it has any. A sigmoid comes with a bias."""
    expert_names: tuple[str, str, str, str] = "mlp", "gate_proj", "up_proj", "down_proj"

    def changed(self, defaults: dict[str, Any], **changes: Any) -> "Family":
        return replace(self, defaults=self.defaults | defaults, **changes)


_ATTENTION_BIAS = {"attention_bias": (*QKV, "o_proj")}
_MLP_BIAS = {"mlp_bias": ("gate_proj", "up_proj", "down_proj")}
_LATENT_BIAS: dict[str, tuple[str, ...]] = {
    "attention_bias": ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")
}

_LLAMA = Family(
    {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}, {**_ATTENTION_BIAS, **_MLP_BIAS}
)
_MISTRAL = _LLAMA.changed(
    {"max_position_embeddings": 131072, "sliding_window": 4096}, windows="all"
)
_QWEN2 = _LLAMA.changed(
    {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
    biases={"": QKV},
    windows="by layer",
)
_QWEN3 = _QWEN2.changed({}, biases=_ATTENTION_BIAS, norms_queries_and_keys=True)
_DEEPSEEK = _LLAMA.changed(
    {
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    has_latent_attention=True,
    rotates_neighbours=True,
)
_GLM = _LLAMA.changed(
    {"max_position_embeddings": 131072, "partial_rotary_factor": 0.5},
    biases={"attention_bias": QKV},
)
_BY_SIGMOID = {
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
}

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL.changed(
        {
            "sliding_window": None,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
        },
        scores="softmax",
        expert_names=("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "qwen2": _QWEN2,
    "qwen3": _QWEN3.changed({"head_dim": 128}),
    "qwen3_moe": _QWEN3.changed(
        {"num_experts_per_tok": 8, "moe_intermediate_size": 768},
        windows="all if used",
        scores="softmax",
    ),
    "deepseek_v2": _DEEPSEEK.changed(
        {"n_shared_experts": 2, "moe_intermediate_size": 1407},
        biases={**_LATENT_BIAS, **_MLP_BIAS},
        scores="softmax",
    ),
    "deepseek_v3": _DEEPSEEK.changed(
        {
            **_BY_SIGMOID,
            "max_position_embeddings": 4096,
            "moe_intermediate_size": 2048,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
            "first_k_dense_replace": 3,
            "rope_interleave": True,
        },
        biases=_LATENT_BIAS,
        scores="sigmoid",
    ),
    "glm4": _GLM.changed(
        {"head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True},
        norms_results=True,
        has_joined_gate=True,
        rotates_neighbours=True,
    ),
    "glm4_moe": _GLM.changed(
        {
            **_BY_SIGMOID,
            "rms_norm_eps": 1e-5,
            "moe_intermediate_size": 1408,
            "first_k_dense_replace": 1,
            "use_qk_norm": False,
        },
        scores="sigmoid",
    ),
}
