"""The decoder's ids and logits, against transformers on the same folder."""

import json

import ascend_runner as ar
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tiny_models import LLAMA3_ROPE, write_model

TRAINED = "original_max_position_embeddings"
PROMPTS = ["<|turn|>hi <mask> there<end>", " a <tool> b<late>", "<s>a b</s> c", "<pad><image>"]


def token(content, **flags):
    return {"content": content, "special": True, "normalized": False, **flags}


def byte_level():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(letters)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return made


def sentence_piece():
    """As Llama 2 has it: the normalizer puts a space before every piece of text."""
    words = ["<unk>", "<s>", "</s>", *"▁abcehirt", "▁a", *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {word: index for index, word in enumerate(words)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    made, steps = tokenizers.Tokenizer(model), tokenizers.normalizers
    made.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    made.add_special_tokens(words[:3])
    return made


DECLARED = {
    "258": token("<tool>", special=False, rstrip=True),
    "256": token("<|turn|>"),
    "257": token("<mask>", lstrip=True),
}
LLAMAS = {"tokenizer_class": "LlamaTokenizer"}
OLDER_FILES = {
    "added_tokens.json": {"<tool>": 257, "<|turn|>": 256},
    "special_tokens_map.json": {"eos_token": "<end>", "mask_token": token("<mask>", lstrip=True)},
}


@pytest.mark.parametrize(
    ("make", "settings", "others"),
    [
        (byte_level, {"added_tokens_decoder": DECLARED}, {}),
        (byte_level, {"added_tokens_decoder": DECLARED, "split_special_tokens": True}, {}),
        (byte_level, {"added_tokens_decoder": DECLARED, "eos_token": "<end>"}, OLDER_FILES),
        (byte_level, {"pad_token": "<pad>", "eos_token": "<end>", "image_token": "<image>"}, {}),
        (byte_level, {"additional_special_tokens": ["<late>", "<tool>"], "bos_token": None}, {}),
        (byte_level, {"extra_special_tokens": {"image_token": "<image>"}}, {}),
        (byte_level, {"bos_token": "<s>", "add_bos_token": True}, {}),
        (byte_level, {}, OLDER_FILES),
        (byte_level, LLAMAS, {}),
        (sentence_piece, {}, {}),
        (sentence_piece, LLAMAS, {}),
        (sentence_piece, {**LLAMAS, "legacy": True}, {}),
        (sentence_piece, {**LLAMAS, "add_prefix_space": False}, {}),
    ],
)
def test_token_ids(tmp_path, make, settings, others):
    write_model(tmp_path)
    make().save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    for name, content in {"tokenizer_config.json": settings, **others}.items():
        (tmp_path / name).write_text(json.dumps(content))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(PROMPTS).input_ids
    assert list(map(ar.Decoder(tmp_path).tokenizer.encode, PROMPTS)) == expected


@pytest.mark.parametrize("settings", [{"added_tokens_decoder": [1]}, {"eos_token": {"a": 1}}])
def test_damaged_tokenizer_settings_are_named(tmp_path, settings):
    write_model(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ar.Error, match="the tokenizer's settings"):
        ar.Decoder(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": LLAMA3_ROPE, TRAINED: 256},
        {"rope_scaling": {key: x for key, x in LLAMA3_ROPE.items() if key != TRAINED}},
        {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 70.0}, TRAINED: 16},
        {"rope_scaling": {"type": "linear", "factor": 3.0}, TRAINED: 16},
    ],
)
def test_rope_settings(tmp_path, changes):
    write_model(tmp_path, **changes)
    ids = list(range(3, 43))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = model(torch.tensor([ids])).logits[0, -1].detach().numpy()
    _, logits = next(ar.Decoder(tmp_path).steps(ids, 1))
    np.testing.assert_allclose(logits.numpy(), expected, atol=1e-4)
