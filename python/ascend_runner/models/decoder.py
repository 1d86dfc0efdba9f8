"""Generating text."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from .._arrays import Array, as_contiguous, as_dtype
from .._native import Error, Plan, Tensor, UnsupportedError, empty
from .._run.runner import Runner
from . import network
from .batch import Batch
from .config import Config
from .files import ModelFiles, require
from .sampling import Sampler
from .text import TextStream, Tokenizer
from .weights import Weights

DTYPES = ("float32", "float16", "bfloat16", "float64")

Prompt = str | Sequence[int]
_CHOOSING = "chat", "temperature", "top_k", "top_p", "seed", "forced"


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


def _progress(layers: range) -> Iterable[int]:
    """Shown on a terminal, once loading has taken a while."""
    bar: Iterable[int] = require("tqdm").tqdm(
        layers, "loading", unit="layer", delay=2, leave=False, disable=None
    )
    return bar


class Decoder:
    """A language model, from a folder or by its Hugging Face name.

    With `layers`, it has only that many. Further keyword arguments go to its `Runner`.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
        layers: int | None = None,
        **runner_options: Any,
    ) -> None:
        self.dtype = as_dtype(dtype)
        if self.dtype.name not in DTYPES:
            raise UnsupportedError(f"dtype: given {self.dtype}, expected one of {DTYPES}")
        # This refuses an absent device before any download, and keeps it open meanwhile.
        _opened = empty(0, self.dtype, device)
        files = ModelFiles(model)
        self.config = Config.read(files, layers)
        self.tokenizer = Tokenizer(files)
        graph = network.build(self.config, Weights(files, self.dtype), _progress)
        self.runner = Runner(graph, device, **runner_options)
        self._binding_lock = threading.Lock()

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 32,
        *,
        on_text: Callable[[str], object] | None = None,
        **options: Any,
    ) -> Generation:
        """Continue a text or token ids. `on_text` gets each piece of text as it comes.

        The options are those of `generate_batch`.
        """
        return self.generate_batch(
            [prompt], max_new_tokens, on_text=on_text and (lambda _, x: on_text(x)), **options
        )[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 32,
        *,
        chat: bool = False,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | None = None,
        forced: Sequence[int] = (),
        on_text: Callable[[int, str], object] | None = None,
    ) -> list[Generation]:
        """Continue several prompts together. `on_text` gets a prompt's number and a piece of text.

        With `chat`, each is a user's message in the model's template. A `temperature` above 0
        samples. The first new tokens are the `forced` ones, whatever the model would choose.
        """
        start = time.perf_counter()
        if isinstance(prompts, str) or not len(prompts):
            raise Error(f"prompts: given {prompts!r:.80}, expected a list of at least one")
        ids = [self._encoded(prompt, chat) for prompt in prompts]
        # Each has its own numbers, so that it gives the same text alone.
        samplers = [Sampler(temperature, top_k, top_p, seed) for _ in ids]
        streams = {at: TextStream(self.tokenizer, x.tolist()) for at, x in enumerate(ids)}
        made, pieces = [list[int]() for _ in ids], [list[str]() for _ in ids]

        def emit(at: int, text: str) -> None:
            pieces[at].append(text)
            if text and on_text:
                on_text(at, text)

        for step, (tokens, _) in enumerate(self._steps(ids, max_new_tokens, samplers, forced)):
            for at in list(streams):
                if tokens[at] in self.config.end_tokens and step >= len(forced):
                    emit(at, streams.pop(at).rest())
                else:
                    made[at].append(tokens[at])
                    emit(at, streams[at].add(tokens[at]))
            if not streams:
                break
        for at, stream in streams.items():
            emit(at, stream.rest())
        seconds = time.perf_counter() - start
        return [
            Generation(
                x.tolist(),
                made[at],
                "".join(pieces[at]),
                "length" if at in streams else "end",
                seconds,
            )
            for at, x in enumerate(ids)
        ]

    def steps(
        self, prompt_ids: Sequence[int], count: int, *, forced: Sequence[int] = ()
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield `count` tokens, each with its logits, which the next step may overwrite.

        The tokens are the `forced` ones, and then the best.
        """
        steps = self._steps([self._checked(prompt_ids, "the prompt")], count, [Sampler()], forced)
        return ((tokens[0], logits) for tokens, logits in steps)

    def plan(self, tokens: int = 1) -> Plan:
        """The plan of a first step over that many tokens."""
        self.config.check_length(tokens)
        return Batch(self.runner, self._binding_lock, self.config, [max(tokens, 1)]).plan(tokens)

    def _encoded(self, prompt: Any, chat: bool) -> Array:
        if not isinstance(prompt, list | tuple | range | np.ndarray):
            prompt = self.tokenizer.encode(prompt, chat)
        elif chat:
            raise Error("chat: given a prompt of token ids, expected a text")
        return self._checked(prompt, "the prompt")

    def _checked(self, given: Any, what: str) -> Array:
        ids: Array = as_contiguous(given, np.dtype("int64"))
        if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
            raise Error(f"{what} has no tokens; expected at least one")
        if not 0 <= ids.min() <= ids.max() < self.config.vocab_size:
            raise Error(f"{what} has token ids outside the model's {self.config.vocab_size} tokens")
        return ids.astype("int64")

    def _steps(
        self, prompts: list[Array], count: int, samplers: list[Sampler], forced: Sequence[int]
    ) -> Iterator[tuple[list[int], Tensor]]:
        if not isinstance(count, int | np.integer) or count < 0:
            raise Error(f"max_new_tokens: given {count!r}, expected an integer of at least 0")
        fixed = self._checked(forced, "forced").tolist() if np.size(forced) else []
        if len(fixed) > count:
            raise Error(f"forced has {len(fixed)} tokens, but max_new_tokens is {count}")
        # The last new token is never fed back.
        lengths = [len(x) + int(count) - 1 for x in prompts]
        self.config.check_length(max(lengths))

        def decode() -> Iterator[tuple[list[int], Tensor]]:
            batch = Batch(self.runner, self._binding_lock, self.config, lengths)
            outputs, positions = batch.start(prompts), np.array([len(x) for x in prompts])
            for step in range(count):
                tokens = self._chosen(outputs, samplers, positions + step)
                tokens = fixed[step : step + 1] * len(tokens) or tokens
                yield tokens, outputs["logits"]
                if step + 1 < count:
                    outputs = batch.step(np.array(tokens), positions + step)

        return decode() if count else iter(())

    def _chosen(
        self, outputs: dict[str, Tensor], samplers: list[Sampler], positions: Array
    ) -> list[int]:
        for top, position in zip(outputs["top_logit"].numpy(), positions, strict=True):
            if not np.isfinite(top):
                raise Error(
                    f"the logits for position {position} hold {top}: the model has overflowed "
                    f"{self.dtype} or has a bad weight. A dump shows the operator where it starts."
                )
        if samplers[0].is_greedy:
            return list(outputs["next_token"].numpy().tolist())
        rows = outputs["logits"].numpy().reshape(len(samplers), -1)
        return [sample(row) for sample, row in zip(samplers, rows, strict=True)]


def generate(
    model: str | PathLike[str],
    prompt: Prompt,
    max_new_tokens: int = 32,
    *,
    on_text: Callable[[str], object] | None = None,
    **options: Any,
) -> Generation:
    """Load `model` and continue `prompt`. The options are those of `Decoder` and its `generate`."""
    choosing = {key: options.pop(key) for key in _CHOOSING if key in options}
    return Decoder(model, **options).generate(prompt, max_new_tokens, on_text=on_text, **choosing)
