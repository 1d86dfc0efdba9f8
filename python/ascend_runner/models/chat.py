"""A model's chat template. It comes with the model, so it runs in Jinja's sandbox."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from .._native import Error
from .files import ModelFiles, require

_MAX_CHARACTERS = 1 << 26


def _template(files: ModelFiles, settings: dict[str, Any]) -> str:
    if path := files.find("chat_template.jinja"):
        return path.read_text("utf-8-sig")
    given = settings.get("chat_template") or files.settings("chat_template.json").get(
        "chat_template"
    )
    if isinstance(given, list):
        given = next((x["template"] for x in given if x["name"] == "default"), None)
    if not isinstance(given, str):
        raise Error("it has none")
    return given


def _refuse(message: str) -> NoReturn:
    raise Error(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def as_chat(files: ModelFiles, text: str) -> str:
    """`text` as a user's message, up to where the assistant answers."""
    settings, sandbox = files.settings("tokenizer_config.json"), require("jinja2.sandbox")
    tokens = files.settings("special_tokens_map.json") | settings
    named = {
        key: x.get("content") if isinstance(x, dict) else x
        for key, x in tokens.items()
        if key.endswith("_token") and x
    }
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    pieces, size = [], 0
    try:
        # These tags only mark the assistant's part, for training.
        source = re.sub(
            r"({%-?\s*)(end)?generation\b",
            lambda x: x[1] + ("endif" if x[2] else "if true"),
            _template(files, settings),
        )
        messages = [{"role": "user", "content": text}]
        for piece in environment.from_string(source).generate(
            named, messages=messages, add_generation_prompt=True
        ):
            pieces.append(piece)
            if (size := size + len(piece)) > _MAX_CHARACTERS:
                raise Error(f"it gives over {_MAX_CHARACTERS:,} characters")
    except Exception as error:  # A template may raise anything.
        raise Error(f"the chat template of {files.name}: {error}") from None
    return "".join(pieces)
