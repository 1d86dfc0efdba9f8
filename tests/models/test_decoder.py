import json

import ascend_runner as ar
import numpy as np
import pytest
from ascend_runner.models.files import ModelFiles
from ascend_runner.models.text import TextStream, Tokenizer
from tiny_models import LLAMA3_ROPE, WORDS, reference_logits, write_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = {
    "llama": {},
    "tied and sharded": {"tie_word_embeddings": True, "shards": 3},
    "qwen2": {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama3 rope": {"rope_scaling": LLAMA3_ROPE},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 90.0}},
}


def check_against_numpy(decoder, config, weights, prompt, count):
    steps = [(token, logits.numpy()) for token, logits in decoder.steps(prompt, count)]
    tokens, logits = zip(*steps, strict=True)
    expected = reference_logits(config, weights, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    np.testing.assert_allclose(logits, expected, atol=3e-4)
    assert list(tokens) == expected.argmax(-1).tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_model_variants_equal_numpy(tmp_path, device, variant):
    config, weights = write_model(tmp_path, **VARIANTS[variant])
    check_against_numpy(ar.Decoder(tmp_path, device=device), config, weights, range(2, 15), 22)


def test_a_prompt_of_several_chunks(tmp_path, device, rng):
    config, weights = write_model(tmp_path)
    prompt = rng.integers(0, len(WORDS), 530).tolist()
    check_against_numpy(ar.Decoder(tmp_path, device=device), config, weights, prompt, 3)


def test_one_plan_serves_every_step_and_the_cache_fits_the_request(tmp_path, device):
    write_model(tmp_path)
    decoder = ar.Decoder(tmp_path, device=device)
    result = decoder.generate("w1 w2 w3", 40)
    assert (result.prompt_ids, result.stop_reason) == ([3, 4, 5], "length")
    assert result.text == "".join(f" {WORDS[token]}" for token in result.token_ids)
    assert (decoder.runner.stats.cache_misses, decoder.runner.stats.executes) == (2, 40)
    assert {cache.shape for cache in decoder.runner.variables.values()} == {(3, 16, 2, 8)}


def test_requests_can_interleave(tmp_path, device):
    write_model(tmp_path)
    decoder, requests = ar.Decoder(tmp_path, device=device), [([2, 3], 12), (range(30), 12)]
    alone = [[token for token, _ in decoder.steps(*request)] for request in requests]
    together = [(a[0], b[0]) for a, b in zip(*(decoder.steps(*r) for r in requests), strict=True)]
    assert together == list(zip(*alone, strict=True))


def test_generation_stops_at_an_end_token(tmp_path):
    write_model(tmp_path)
    tokens = ar.generate(tmp_path, "w1", 8).token_ids
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, tokens[3]]}))
    result = ar.generate(tmp_path, "w1", 8)
    assert (result.token_ids, result.stop_reason) == (tokens[: tokens.index(tokens[3])], "end")
    assert ar.generate(tmp_path, "w1", 0).token_ids == []


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"hidden_act": "gelu", "rope_interleaved": True}, "hidden_act.*rope_interleaved"),
        ({"rope_scaling": {"type": "longrope", "factor": 4.0}}, "rope_scaling of type 'longrope'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_experts": 4, "scoring_func": "tanh"}, "scoring_func.*num_experts"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"edit": lambda w: w.update({"model.q_norm.weight": np.ones(8)})}, "q_norm"),
        ({"edit": lambda w: w.update({"lm_head.weight": np.ones(8, "int8")})}, "quantised"),
    ],
)
def test_maths_that_we_lack_is_refused_by_name(tmp_path, changes, named):
    write_model(tmp_path, **changes)
    with pytest.raises(ar.UnsupportedError, match=named):
        ar.generate(tmp_path, "w1 w2", 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": "24"}, "hidden_size is '24', expected a positive integer"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"intermediate_size": 41}, r"gate_proj.weight has shape \(40, 24\).*\(41, 24\)"),
        ({"max_position_embeddings": 8}, "9 positions.*max_position_embeddings is 8"),
        ({"edit": lambda w: w.pop("lm_head.weight")}, "have no lm_head.weight"),
        ({"edit": lambda w: w["model.norm.weight"].fill(np.nan)}, "logits .* hold nan"),
    ],
)
def test_a_broken_model_is_explained(tmp_path, changes, message):
    write_model(tmp_path, **changes)
    with pytest.raises(ar.Error, match=message):
        ar.generate(tmp_path, "w1 w2", 8)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(tmp_path, name):
    write_model(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ar.Error, match=f"cannot read .*{name}"):
        ar.Decoder(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(ar.Error, match=name):
        ar.Decoder(tmp_path)


@pytest.mark.parametrize(("capture", "reuse"), [(True, True), (False, True), (False, False)])
def test_smollm2_equals_transformers(by_transformers, device, capture, reuse):
    smollm2 = ar.Decoder(SMOLLM2, device=device, capture=capture, reuse_executors=reuse)
    for prompt, prompt_ids, token_ids, text, first_logits in by_transformers:
        result = smollm2.generate(prompt, len(token_ids))
        assert (result.prompt_ids, result.token_ids, result.text) == (prompt_ids, token_ids, text)
        _, logits = next(smollm2.steps(prompt_ids, 1))
        np.testing.assert_allclose(logits.numpy(), first_logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_smollm2_makes_sense_and_packs_its_intermediates(device, dtype):
    decoder, pieces = ar.Decoder(SMOLLM2, dtype=dtype, device=device), []
    result = decoder.generate("The days of the week are Monday, Tuesday,", 6, on_text=pieces.append)
    assert result.text == "".join(pieces) == " Wednesday, Thursday, Friday,"
    assert len(pieces) == 6
    for tokens in (1, 2, 5, 17, 128, 512):
        plan = decoder.plan(tokens)
        assert plan.intermediate_size <= 1.05 * plan.lower_bound


def test_streamed_text_never_splits_a_character():
    tokenizer = Tokenizer(ModelFiles(SMOLLM2))
    text = " 昇腾 🙂 naïve"
    stream = TextStream(tokenizer, tokenizer.encode("Say"))
    pieces = [stream.add(token) for token in tokenizer.encode(text)]
    assert "" in pieces
    assert "".join(pieces) + stream.rest() == text


@pytest.fixture(scope="module")
def by_transformers():
    """Prompts, with their ids, their greedy continuations and the first step's logits."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cases = []
    for prompt in "The capital of France is", "def fibonacci(n):", "你好, one, two, three,":
        given = tokenizer(prompt, return_tensors="pt")
        made, ids = (
            model.generate(**given, max_new_tokens=12, **options),
            given.input_ids[0].tolist(),
        )
        new = [x for x in made.sequences[0, len(ids) :].tolist() if x != tokenizer.eos_token_id]
        cases.append((prompt, ids, new, tokenizer.decode(new), made.logits[0][0].numpy()))
    return cases
