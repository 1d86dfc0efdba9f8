"""Small random decoders on disk, and a NumPy forward pass to check ours against."""

import json

import numpy as np
from helpers import softmax
from safetensors.numpy import save_file

WORDS = ["<unk>", "<end>", *(f"w{index}" for index in range(48))]
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "max_position_embeddings": 1024,
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    "model": {
        "type": "WordLevel",
        "vocab": {word: index for index, word in enumerate(WORDS)},
        "unk_token": "<unk>",
    },
}


def random_weights(config):
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = (config[f"num_{kind}_heads"] * size for kind in ("attention", "key_value"))
    shapes = {"model.embed_tokens.weight": (len(WORDS), hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (len(WORDS), hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if (
                (config["model_type"] == "qwen2" and name[-6:] in ("q_proj", "k_proj", "v_proj"))
                or (config.get("attention_bias") and "self_attn" in name)
                or (config.get("mlp_bias") and "mlp" in name)
            ):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, dtype="float32") / 3 + ("norm" in name)
        for name, shape in shapes.items()
    }


def write_model(folder, shards=1, edit=lambda weights: None, **changes):
    config = {**CONFIG, **changes}
    weights = random_weights({**config, **{key: CONFIG[key] for key in CONFIG if "size" in key}})
    edit(weights)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return config, weights
    homes = {name: f"part-{index % shards}.safetensors" for index, name in enumerate(weights)}
    for shard in set(homes.values()):
        save_file({name: weights[name] for name in weights if homes[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return config, weights


def frequencies(config):
    size = config["head_dim"]
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    plain = rope.get("rope_theta", config["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    if rope.get("rope_type") != "llama3":
        return plain / rope.get("factor", 1)
    ends = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    return plain * np.interp(turns, ends, (1 / rope["factor"], 1))


def reference_logits(config, weights, ids):
    """The logits at every position, in float64 and with no cache."""
    count, size = len(ids), config["head_dim"]
    angles = np.exp(1j * np.arange(count)[:, None, None] * frequencies(config))

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        mean_square = (x**2).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * angles
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][ids].astype("float64")
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{p}_proj").reshape(count, -1, size) for p in "qkv")
        k, v = (t.repeat(q.shape[1] // t.shape[1], axis=1) for t in (rotate(k), v))
        scores = np.einsum("qhd,khd->hqk", rotate(q), k) / np.sqrt(size)
        attention = softmax(np.where(np.tri(count, dtype=bool), scores, -np.inf))
        mixed = np.einsum("hqk,khd->qhd", attention, v).reshape(count, -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(h, f"{layer}.mlp.{p}_proj") for p in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return norm(x, "model.norm") @ head.T


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
