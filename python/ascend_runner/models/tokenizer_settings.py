"""What transformers adds to `tokenizer.json` from the files beside it."""

from collections.abc import Iterator
from typing import Any

from .files import ModelFiles

_NAMED = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

Token = dict[str, Any]


def _special_tokens(settings: dict[str, Any]) -> Iterator[Token]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    own = [key for key in settings if key.endswith("_token") and key not in _NAMED]
    named = [settings.get(key) for key in (*_NAMED, *own)]
    for token in (*named, *(extra.values() if isinstance(extra, dict) else extra)):
        if isinstance(token, str | dict):
            yield {**(token if isinstance(token, dict) else {"content": token}), "special": True}


def added_tokens(
    files: ModelFiles, settings: dict[str, Any], definition: dict[str, Any]
) -> list[Token]:
    """In the order that gives them their ids, as arguments of `tokenizers.AddedToken`."""
    in_definition = definition.get("added_tokens", [])
    if "added_tokens_decoder" in settings:
        by_id = {int(id): token for id, token in settings["added_tokens_decoder"].items()}
        special = list(_special_tokens(settings))
    else:
        # Older models spread them over two more files.
        special = list(_special_tokens(settings | files.settings("special_tokens_map.json")))
        names = {token["content"] for token in special}
        by_id = {
            id: {"content": text, "special": text in names}
            for text, id in files.settings("added_tokens.json").items()
        }
        by_id |= {token["id"]: token for token in in_definition}
    tokens = [by_id[id] for id in sorted(by_id)]
    known = {token["content"] for token in (*tokens, *in_definition)}
    tokens += [token for token in special if token["content"] not in known]
    return [{flag: token[flag] for flag in _FLAGS if flag in token} for token in tokens]


def _is_byte_level(step: Any) -> bool:
    return bool(step) and (
        step["type"] == "ByteLevel" or any(map(_is_byte_level, step.get("pretokenizers", ())))
    )


def word_splitting(
    model_type: str, settings: dict[str, Any], definition: dict[str, Any]
) -> dict[str, Any]:
    """For Llama's SentencePiece vocabularies, the settings decide where a leading space goes."""
    is_llamas = (settings.get("tokenizer_class") or "").removesuffix("Fast") == "LlamaTokenizer"
    if model_type != "llama" or not is_llamas or _is_byte_level(definition.get("pre_tokenizer")):
        return {}
    scheme = "always" if settings.get("legacy") else "first"
    splitter = {
        "type": "Metaspace",
        "replacement": _SPACE,
        "prepend_scheme": "never" if settings.get("add_prefix_space") is False else scheme,
        "split": False,
    }
    return {"normalizer": None, "pre_tokenizer": splitter}
