"""Tiny random models of each family, made by transformers, and quantised forms of checkpoints."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import TOKENIZER

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
SIZES |= {
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 100.0,
}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 3}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
GROUPS = {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    **EXPERTS,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
MODELS = {
    "llama": {},
    "qwen2": {**WINDOW, "max_window_layers": 1},
    "qwen3": {
        "head_dim": 16,
        "attention_bias": True,
        "rope_parameters": YARN,
        "tie_word_embeddings": True,
    },
    "qwen3 dynamic": {
        "head_dim": 8,
        "max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 100.0},
    },
    "qwen3 windows": {
        "head_dim": 8,
        **WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "qwen3_moe": {"num_experts": 6, "mlp_only_layers": [1], "norm_topk_prob": True, **EXPERTS},
    "qwen3_moe sparse": {"num_experts": 6, "decoder_sparse_step": 2, **EXPERTS, **WINDOW},
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
    "deepseek_v2": {
        **LATENT,
        **GROUPS,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "deepseek_v2 greedy": {
        **LATENT,
        **GROUPS,
        "q_lora_rank": 14,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "deepseek_v3": {
        **LATENT,
        **GROUPS,
        "q_lora_rank": 14,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    },
    "deepseek_v3 halves": {
        **LATENT,
        **GROUPS,
        "q_lora_rank": 14,
        "rope_interleave": False,
        "norm_topk_prob": False,
        "rms_norm_eps": 0.1,
    },
    "glm4": {"head_dim": 16},
    "glm4_moe": {**GROUPS, "head_dim": 16, "use_qk_norm": True, "attention_bias": True},
}


def write(folder, name, shard="1GB", **changes):
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    settings = json.loads(json.dumps(SIZES | MODELS[name] | changes))
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name.split()[0], **settings)
    )
    for key, tensor in model.state_dict().items():
        tensor.normal_("norm" in key, 0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return model.eval()


@torch.no_grad()
def logits_of(model, prompt, tokens):
    """Of the prompt, and then of a step for each token."""
    result = model(torch.tensor([list(prompt)]))
    rows = [result.logits[0, -1]]
    for token in tokens:
        result = model(torch.tensor([[token]]), past_key_values=result.past_key_values)
        rows.append(result.logits[0, -1])
    return torch.stack(rows).numpy()


def quantized(scheme, weight, bias, is_packed=False):
    """A layer's tensors in the checkpoint, and its arithmetic."""
    rows, depth = weight.shape
    bias = torch.zeros(rows) if bias is None else bias
    if scheme == "FP8":
        blocks = (
            torch.nn.functional.max_pool2d(weight.abs()[None], (12, 24), ceil_mode=True)[0] / 448
        )
        scale = blocks.repeat_interleave(12, 0).repeat_interleave(24, 1)[:rows, :depth]
        bits = (weight / scale).to(torch.float8_e4m3fn)
        return {
            "weight": bits,
            "weight_scale_inv": blocks,
        }, lambda x: x @ (bits.float() * scale).T + bias
    if scheme == "W8A16":
        groups = weight.reshape(rows, -1, min(depth, 32))
        scale = (groups.amax(2) - groups.amin(2)) / 255
        offset = (-128 - groups.amin(2) / scale).round()
        ints = (groups / scale[..., None] + offset[..., None]).round().clamp(-128, 127)
        real = ((ints - offset[..., None]) * scale[..., None]).reshape(rows, depth)
        return {
            "weight": ints.reshape(rows, depth).char(),
            "weight_scale": scale,
            "weight_offset": offset,
        }, lambda x: x @ real.T + bias
    scale = weight.abs().amax(1, keepdim=True) / (7 if scheme == "W4A8_DYNAMIC" else 127)
    ints = (weight / scale).round()
    if scheme == "W8A8":
        step, offset = torch.tensor([0.11]), torch.tensor([-9.0])
        factor = scale[:, 0] * step
        added = (bias / factor - offset * ints.sum(1)).round()
        stored = factor.view(torch.int32).long() if is_packed else factor
        used = (factor.view(torch.int32) & -8192).view(torch.float32) if is_packed else factor
        tensors = {
            "weight": ints.char(),
            "input_scale": step,
            "input_offset": offset,
            "deq_scale": stored,
            "quant_bias": added.int(),
        }
        return (
            tensors,
            lambda x: ((x / step + offset).round().clamp(-128, 127) @ ints.T + added) * used,
        )

    def dynamic(x):
        by_token = x.abs().amax(-1, keepdim=True) / 127
        return (x / by_token).round() @ ints.T * scale[:, 0] * by_token + bias

    tensors = {"weight": ints.char(), "weight_scale": scale, "weight_offset": torch.zeros(rows, 1)}
    if scheme == "W4A8_DYNAMIC":
        tensors["weight"] = (ints[::2].char() & 15) | (ints[1::2].char() << 4)
        tensors["scale_bias"] = 8 * (ints * scale).sum(1, keepdim=True)
    return tensors, dynamic


def quantize(source, target, scheme_of, is_old=False, edit=lambda tensors: None):
    """Writes a checkpoint as msModelSlim does, or in FP8. Returns each layer's arithmetic."""
    tensors = {key: x.float() for key, x in load_file(source / "model.safetensors").items()}
    config, schemes, layers = (
        json.loads((source / "config.json").read_text()),
        dict.fromkeys(tensors, "FLOAT"),
        {},
    )
    for name in [
        key.removesuffix(".weight")
        for key in tensors
        if key.endswith(("proj.weight", "mqa.weight"))
    ]:
        if (scheme := scheme_of(name)) != "FLOAT":
            own, layers[name] = quantized(
                scheme, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"), is_old
            )
            tensors |= {f"{name}.{key}": x.clone() for key, x in own.items()}
            schemes |= {f"{name}.{key}": scheme for key in own}
    edit(tensors)
    target.mkdir()
    (target / "tokenizer.json").write_bytes((source / "tokenizer.json").read_bytes())
    if "FP8" in schemes.values():
        config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "weight_block_size": [12, 24],
        }
        save_file(tensors, target / "model.safetensors")
    else:
        save_file(tensors, target / f"quant_model_weight{'_w8a8' if is_old else 's'}.safetensors")
        schemes |= {
            "model_quant_type": "W8A8",
            "version": "1.0.0",
            "metadata": {},
            "kv_cache_type": None,
        }
        (target / f"quant_model_description{'_w8a8' * is_old}.json").write_text(json.dumps(schemes))
    (target / "config.json").write_text(json.dumps(config))
    return layers


def with_arithmetic(model, layers):
    """The float model, with those layers replaced."""

    def experts(prefix):
        def forward(x, choices, weights):
            y = torch.zeros_like(x)
            for token, rank in np.ndindex(choices.shape):
                gate, up, down = (
                    layers[f"{prefix}.{choices[token, rank]}.{name}_proj"]
                    for name in ("gate", "up", "down")
                )
                y[token] += weights[token, rank] * down(
                    torch.nn.functional.silu(gate(x[token])) * up(x[token])
                )
            return y

        return forward

    for name, module in model.named_modules():
        if name in layers or f"{name}.0.up_proj" in layers:
            module.forward = layers.get(name) or experts(name)
    return model


SERVED = {
    "hidden_size": 64,
    "head_dim": 128,
    "attention_bias": False,
    "max_position_embeddings": 8192,
    "eos_token_id": None,
}
"""Heads as served models have them, for which an NPU has fused kernels."""
