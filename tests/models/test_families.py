"""Each family against transformers, and quantised ones against their arithmetic in PyTorch."""

import json
from contextlib import nullcontext

import ascend_runner as ar
import families
import numpy as np
import pytest
import simulator
import torch
import transformers
from helpers import cli
from safetensors.torch import load_file, save_file

PROMPT, FORCED = [(7 * at) % 50 for at in range(21)], [5, 9, 2, 30]
SCHEMES = ["W8A8", "W8A8_DYNAMIC", "W8A16", "W4A8_DYNAMIC", "FP8"]


def logits(folder, dump=None, **options):
    decoder = ar.Decoder(folder, **options)
    with ar.dump(dump) if dump else nullcontext():
        return np.stack([x.numpy() for _, x in decoder.steps(PROMPT, 5, forced=FORCED)]).astype(
            "float32"
        )


@pytest.mark.parametrize("name", families.MODELS)
def test_a_family_gives_transformers_logits_and_replays_whole(name, device, tmp_path):
    expected = families.logits_of(families.write(tmp_path, name), PROMPT, FORCED)
    np.testing.assert_allclose(logits(tmp_path, tmp_path / "d", device=device), expected, atol=2e-4)
    assert (replayed := ar.replay(tmp_path / "d")).status == 0, replayed


def mixed(name):
    return (
        "FLOAT"
        if "kv_b" in name
        else "W4A8_DYNAMIC"
        if ".experts." in name
        else "W8A8_DYNAMIC"
        if "mlp" in name
        else "W8A8"
    )


@pytest.mark.parametrize("scheme", [*SCHEMES, "mixed"])
def test_a_quantised_model(scheme, device, tmp_path):
    model = families.write(
        tmp_path / "f", "deepseek_v3" if scheme in ("mixed", "FP8") else "glm4_moe"
    )
    layers = families.quantize(
        tmp_path / "f",
        tmp_path / "q",
        mixed if scheme == "mixed" else lambda _: scheme,
        scheme == "mixed",
    )
    expected = families.logits_of(families.with_arithmetic(model, layers), PROMPT, FORCED)
    np.testing.assert_allclose(logits(tmp_path / "q", device=device), expected, atol=2e-4)
    logits(tmp_path / "f", tmp_path / "golden")
    for dtype in "float16", "bfloat16":
        logits(tmp_path / "q", tmp_path / dtype, device=device, dtype=dtype)
        assert (replayed := ar.replay(tmp_path / dtype)).status == 0, replayed
        result = ar.compare(tmp_path / "golden", tmp_path / dtype)
        assert result.status == 0, result.summary()
        worst = max(result.quantisation_losses, key=result.quantisation_losses.get)
        assert worst in result.summary()
        if scheme == "mixed":
            # Both scale each token, and 4 bits round 18 times as coarsely as 8.
            four, eight = (
                [loss for name, loss in result.quantisation_losses.items() if part in name]
                for part in (".experts.", ".shared_experts.")
            )
            assert min(four) > 3 * max(eight)


@pytest.mark.npu_only
def test_quantised_products_and_experts_are_aclnn_calls_with_no_wait(device, tmp_path):
    families.write(tmp_path / "f", "glm4_moe")
    schemes = {"q_proj": "W8A8", "o_proj": "W8A16"}
    families.quantize(
        tmp_path / "f", tmp_path / "q", lambda name: schemes.get(name[-6:], "W8A8_DYNAMIC")
    )
    decoder, before = ar.Decoder(tmp_path / "q", dtype="bfloat16", device=device), simulator.calls()
    decoder.generate(PROMPT, 6, forced=range(6))
    names = (
        "Quantize",
        "DynamicQuant",
        "QuantMatmulV5",
        "WeightQuantBatchMatmulV2",
        "GroupedMatmulV4",
    )
    assert {f"aclnn{name}" for name in names} <= set(simulator.calls() - before)
    assert (decoder.runner.stats.cache_misses, decoder.plan().host_syncs) == (2, [])


LAYER = "model.layers.1"


def scaled(name, factor, rows=slice(None)):
    return lambda tensors: tensors[f"{LAYER}.{name}"][rows].mul_(factor)


def twice_the_bias(tensors):
    name = f"{LAYER}.self_attn.v_proj"
    tensors[f"{name}.quant_bias"] += (tensors[f"{name}.bias"] / tensors[f"{name}.deq_scale"]).int()


@pytest.mark.parametrize(
    ("scheme", "edit", "name"),
    [
        ("W8A8", scaled("self_attn.q_proj.deq_scale", 1.05), "self_attn.q_proj.deq_scale"),
        ("W8A8", scaled("self_attn.k_proj.input_offset", 0), "self_attn.k_proj.quant_bias"),
        ("W8A8", twice_the_bias, "self_attn.v_proj.quant_bias"),
        ("W8A16", scaled("self_attn.o_proj.weight_offset", 0), "self_attn.o_proj.weight_offset"),
        (
            "W8A8_DYNAMIC",
            scaled("mlp.experts.2.up_proj.weight_scale", 2, 3),
            "mlp.experts.up_proj.weight_scale",
        ),
        (
            "W4A8_DYNAMIC",
            scaled("mlp.experts.5.down_proj.weight", 0, 1),
            "mlp.experts.down_proj.weight",
        ),
        ("FP8", scaled("mlp.gate.weight", 1.1), "mlp.gate.weight"),
        ("W8A8", scaled("input_layernorm.weight", 1.1), "input_layernorm.weight"),
    ],
)
def test_a_fault_of_quantisation_is_the_cause(scheme, edit, name, tmp_path):
    families.write(tmp_path / "f", "glm4_moe")
    families.quantize(tmp_path / "f", tmp_path / "q", lambda _: scheme, edit=edit)
    logits(tmp_path / "f", tmp_path / "golden")
    logits(tmp_path / "q", tmp_path / "target", dtype="bfloat16")
    assert [
        (x.kind, x.name) for x in ar.compare(tmp_path / "golden", tmp_path / "target").causes
    ] == [("weight", f"{LAYER}.{name}")]


def edited(folder, edit):
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")


def test_smoothing_is_no_cause(tmp_path):
    def smooth(tensors):
        factors = torch.linspace(0.5, 3, 32)
        tensors[f"{LAYER}.input_layernorm.weight"] /= factors
        for name in "qkv":
            tensors[f"{LAYER}.self_attn.{name}_proj.weight"] *= factors

    families.write(tmp_path / "f", "qwen3")
    logits(tmp_path / "f", tmp_path / "golden")
    edited(tmp_path / "f", smooth)
    families.quantize(tmp_path / "f", tmp_path / "q", lambda _: "W8A8")
    logits(tmp_path / "q", tmp_path / "target")
    assert (result := ar.compare(tmp_path / "golden", tmp_path / "target")).status == 0, result


@pytest.mark.parametrize(
    "name",
    ["mlp.gate.weight", "mlp.gate.e_score_correction_bias", "mlp.experts.4.gate_proj.weight", None],
)
def test_a_fault_in_a_router_or_an_expert_is_the_cause(name, tmp_path):
    families.write(tmp_path / "m", "deepseek_v3")
    logits(tmp_path / "m", tmp_path / "golden")
    edited(tmp_path / "m", scaled(name, 1.2) if name else lambda _: None)
    logits(tmp_path / "m", tmp_path / "target", dtype="bfloat16")
    causes = ar.compare(tmp_path / "golden", tmp_path / "target").causes
    assert [x.name for x in causes] == ([f"{LAYER}.{name.replace('.4.', '.')}"] if name else [])


def test_fewer_layers_need_only_their_shards(tmp_path):
    model = families.write(tmp_path, "qwen3_moe", shard="20KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {
        shard
        for name, shard in shards.items()
        if not name.startswith(("model.layers.1", "model.layers.2"))
    }
    assert [(tmp_path / shard).unlink() for shard in set(shards.values()) - needed]
    model.model.layers = model.model.layers[:1]
    np.testing.assert_allclose(
        logits(tmp_path, layers=1), families.logits_of(model, PROMPT, FORCED), atol=2e-4
    )
    with pytest.raises(ar.Error, match="expected 1 to its num_hidden_layers of 3"):
        ar.Decoder(tmp_path, layers=4)


def test_a_tied_table_under_the_heads_name(tmp_path):
    expected = families.logits_of(families.write(tmp_path, "qwen3"), PROMPT, FORCED)
    edited(tmp_path, lambda x: x.update({"lm_head.weight": x.pop("model.embed_tokens.weight")}))
    np.testing.assert_allclose(logits(tmp_path), expected, atol=2e-4)


@pytest.mark.parametrize(
    "setting", [{"x.weight": "W4A4"}, {"kv_cache_type": "C8"}, {"optional": {"quarot": {}}}]
)
def test_a_scheme_that_we_lack_is_refused_by_name(setting, tmp_path):
    families.write(tmp_path, "qwen3")
    (tmp_path / "quant_model_description.json").write_text(json.dumps(setting))
    with pytest.raises(ar.UnsupportedError, match=next(iter(setting))):
        ar.Decoder(tmp_path)


@pytest.mark.parametrize("name", ["qwen3 windows", "deepseek_v3"])
def test_long_prompts_in_one_batch(name, device, tmp_path, rng):
    model = families.write(
        tmp_path,
        name,
        max_position_embeddings=1024,
        eos_token_id=None,
        **{"sliding_window": 300} if "windows" in name else {},
    )
    prompts = [rng.integers(0, 50, length).tolist() for length in (600, 1, 40)]
    for prompt, result in zip(
        prompts, ar.Decoder(tmp_path, device=device).generate_batch(prompts, 4), strict=True
    ):
        assert (
            result.token_ids
            == families.logits_of(model, prompt, result.token_ids[:-1]).argmax(1).tolist()
        )


def test_sampling_follows_transformers_distribution_and_a_seed(tmp_path):
    scores = torch.from_numpy(
        families.logits_of(families.write(tmp_path, "qwen3", eos_token_id=None), [3], [])
    )
    for warper in (
        transformers.TemperatureLogitsWarper(2.0),
        transformers.TopKLogitsWarper(9),
        transformers.TopPLogitsWarper(0.7),
    ):
        scores = warper(None, scores)
    decoder, options = ar.Decoder(tmp_path), {"temperature": 2, "top_k": 9, "top_p": 0.7}
    drawn = [decoder.generate([3], 1, seed=seed, **options).token_ids[0] for seed in range(1500)]
    shares, expected = np.bincount(drawn, minlength=50) / len(drawn), scores.softmax(1)[0].numpy()
    assert ((shares > 0) == (expected > 0)).all()
    np.testing.assert_allclose(shares, expected, atol=0.04)
    texts = {x.text for x in decoder.generate_batch([[3], [3]], 9, seed=1, **options)}
    assert texts == {decoder.generate([3], 9, seed=1, **options).text}


def test_chat_is_transformers_template_and_is_sandboxed(tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is {{ 2 + 2 }}?"
    expected = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True
    )
    assert ar.generate(name, text, 0, chat=True, layers=1).prompt_ids == expected["input_ids"]
    families.write(tmp_path, "qwen3")
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ar.Error, match=r"chat template.*unsafe"):
        ar.generate(tmp_path, "w1", chat=True)
    with pytest.raises(ar.Error, match="given a prompt of token ids, expected a text"):
        ar.generate(tmp_path, [4], chat=True)


def test_the_command_takes_ids_and_forced_tokens(tmp_path):
    families.write(tmp_path, "glm4")
    options = (
        "--prompt",
        "w1 w2",
        "--prompt-ids",
        "[3, 4]",
        "--forced-ids",
        "1,7",
        "--max-new-tokens",
        "3",
        "--layers",
        "2",
    )
    first, second = json.loads(cli("generate", tmp_path, *options, "--json").stdout)["results"]
    assert (first, first["token_ids"][:2]) == (second, [1, 7])
