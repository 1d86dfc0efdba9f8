"""Between text and token ids."""

import json

from .._native import Error
from .chat import as_chat
from .files import ModelFiles, read_json, require
from .tokenizer_settings import added_tokens, word_splitting

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        path, tokenizers = files.path("tokenizer.json"), require("tokenizers")
        definition, settings = read_json(path), files.settings("tokenizer_config.json")
        try:
            added = [tokenizers.AddedToken(**x) for x in added_tokens(files, settings, definition)]
            model_type = files.settings("config.json").get("model_type", "")
            definition |= word_splitting(model_type, settings, definition)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Error(
                f"cannot read the tokenizer's settings in {files.name}: {error!r}"
            ) from None
        # Settings left over from training would cut or pad the prompt.
        definition |= {"truncation": None, "padding": None}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
            tokenizer.add_tokens(added)
            if settings.get("split_special_tokens"):
                tokenizer.encode_special_tokens = True
            # tokenizers 1 added this step. transformers still pins 0.x, so users have either.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # The library raises plain Exceptions.
            raise Error(f"cannot read {path}: {error}") from None

    def encode(self, text: str, chat: bool = False) -> list[int]:
        """With the tokens that the tokenizer adds itself, or else those of the chat template."""
        try:
            str.encode(text)
        except (TypeError, UnicodeError):
            raise Error(f"prompt: given {text!r}, expected valid Unicode text") from None
        text = as_chat(self._files, text) if chat else text
        return list(self._tokenizer.encode(text, add_special_tokens=not chat).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


class TextStream:
    """Turns new tokens into text, holding back a character until its last byte has come.

    Tokens are decoded after the ones before them, because a leading space depends on those.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._context = prompt_ids
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text of the tokens that have been held back."""
        known = len(self._tokenizer.decode(self._context))
        return self._tokenizer.decode(self._context + self._pending)[known:]
