"""Greedy generation."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from .._arrays import Array, as_contiguous, as_dtype
from .._native import Binding, Error, Plan, Tensor, UnsupportedError, empty, tensor
from .._run.runner import Runner
from . import llama
from .config import Config
from .files import ModelFiles
from .text import TextStream, Tokenizer
from .weights import Weights

DTYPES = ("float32", "float16", "bfloat16", "float64")

PROMPT_CHUNK = 512
"""The most prompt tokens in one run, which bounds the workspace."""


@dataclass(frozen=True)
class Generation:
    """What `generate` made."""

    prompt_ids: list[int]
    token_ids: list[int]
    """The new tokens, without the end-of-text token."""
    text: str
    stop_reason: Literal["end", "length"]
    seconds: float
    """Not counting the time to load the model."""


class Decoder:
    """A Llama, Mistral or Qwen2 model, from a folder or by its Hugging Face name.

    Further keyword arguments go to its `Runner`.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
        **runner_options: Any,
    ) -> None:
        self.dtype = as_dtype(dtype)
        if self.dtype.name not in DTYPES:
            raise UnsupportedError(f"dtype: given {self.dtype}, expected one of {DTYPES}")
        # This refuses an absent device before any download, and keeps it open meanwhile.
        _opened = empty(0, self.dtype, device)
        files = ModelFiles(model)
        self.config = Config.read(files)
        self.tokenizer = Tokenizer(files)
        self.runner = Runner(
            llama.build(self.config, Weights(files, self.dtype), self.dtype),
            device,
            **runner_options,
        )
        self._binding_lock = threading.Lock()

    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 32,
        *,
        on_text: Callable[[str], object] | None = None,
    ) -> Generation:
        """Continue `prompt` as it is given. `on_text` gets each piece of text as it comes."""
        start = time.perf_counter()
        prompt_ids = self.tokenizer.encode(prompt)
        stream, token_ids, pieces = TextStream(self.tokenizer, prompt_ids), [], []

        def emit(text: str) -> None:
            pieces.append(text)
            if text and on_text:
                on_text(text)

        for token, _ in self.steps(prompt_ids, max_new_tokens):
            if token in self.config.end_tokens:
                break
            token_ids.append(token)
            emit(stream.add(token))
        emit(stream.rest())
        reason: Literal["end", "length"] = "end" if len(token_ids) < max_new_tokens else "length"
        seconds = time.perf_counter() - start
        return Generation(prompt_ids, token_ids, "".join(pieces), reason, seconds)

    def steps(self, prompt_ids: Sequence[int], count: int) -> Iterator[tuple[int, Tensor]]:
        """Yield `count` greedy tokens, each with its logits, which the next step may overwrite."""
        ids: Array = as_contiguous(prompt_ids, np.dtype("int64"))
        if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
            raise Error("the prompt has no tokens; expected at least one")
        if not 0 <= ids.min() <= ids.max() < self.config.vocab_size:
            raise Error(
                f"the prompt has token ids outside the model's {self.config.vocab_size} tokens"
            )
        if not isinstance(count, int | np.integer) or count < 0:
            raise Error(f"max_new_tokens: given {count!r}, expected an integer of at least 0")
        # The last new token is never fed back.
        length = len(ids) + int(count) - 1
        self.config.check_length(length)
        return self._decode(ids.astype(np.int32), length) if count else iter(())

    def plan(self, tokens: int = 1) -> Plan:
        """The plan of a first step over that many tokens."""
        self.config.check_length(tokens)
        blocks = -(-tokens // llama.BLOCK_SIZE)
        zeros = np.zeros(llama.cache_shape(self.config, blocks), self.dtype)
        with self._binding_lock:
            for name in self.runner.variables:
                self.runner.set_variable(name, zeros)
            return self.runner.setup(tokens=(tokens,), positions=(tokens,), block_ids=(blocks,))

    def _decode(self, ids: Array, length: int) -> Iterator[tuple[int, Tensor]]:
        device, blocks = self.runner.device, -(-length // llama.BLOCK_SIZE)
        zeros = np.zeros(llama.cache_shape(self.config, blocks), self.dtype)
        caches = {name: tensor(zeros, device) for name in self.runner.variables}
        block_ids = tensor(np.arange(blocks, dtype=np.int32), device)

        def bind(tokens: Tensor, positions: Tensor) -> Binding:
            # A binding keeps the caches that it was made with, so requests can interleave.
            inputs = {"tokens": tokens, "positions": positions, "block_ids": block_ids}
            with self._binding_lock:
                for name, cache in caches.items():
                    self.runner.set_variable(name, cache)
                return self.runner.setup(inputs).bind(inputs)

        for start in range(0, len(ids), PROMPT_CHUNK):
            chunk = ids[start : start + PROMPT_CHUNK]
            places = np.arange(start, start + len(chunk), dtype=np.int32)
            outputs = bind(tensor(chunk, device), tensor(places, device)).execute()
        token = self._chosen(outputs, len(ids))
        yield token, outputs["logits"]

        tokens, positions = empty(1, "int32", device), empty(1, "int32", device)
        step = bind(tokens, positions)
        for position in range(len(ids), length):
            tokens.copy_from(np.array([token], np.int32))
            positions.copy_from(np.array([position], np.int32))
            outputs = step.execute()
            token = self._chosen(outputs, position + 1)
            yield token, outputs["logits"]

    def _chosen(self, outputs: dict[str, Tensor], position: int) -> int:
        if not np.isfinite(top := outputs["top_logit"].numpy()[0]):
            raise Error(
                f"the logits for position {position} hold {top}: the model has overflowed "
                f"{self.dtype} or has a bad weight. A dump shows the operator where that starts."
            )
        return int(outputs["next_token"].numpy()[0])


def generate(
    model: str | PathLike[str],
    prompt: str,
    max_new_tokens: int = 32,
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    on_text: Callable[[str], object] | None = None,
    **runner_options: Any,
) -> Generation:
    """Load `model` and continue `prompt` greedily."""
    decoder = Decoder(model, dtype=dtype, device=device, **runner_options)
    return decoder.generate(prompt, max_new_tokens, on_text=on_text)
