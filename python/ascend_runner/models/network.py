"""The graph of a decoder. It serves both the prompts and each later step."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from .._graph.graph import Graph
from .._graph.value import Value
from .._native import UnsupportedError
from ..ops._operands import apply, apply_many
from .config import Config, Experts, Latent
from .projections import Projections, Rows
from .weights import Weights

_LATENT_EPS = 1e-6


class _Positions(NamedTuple):
    """What every layer needs to know about where the tokens are."""

    slots: Value
    cos: Value
    sin: Value
    seq_lens: Value
    block_table: Value
    context_lens: Value


def build(config: Config, weights: Weights, progress: Callable[[range], Iterable[int]]) -> Graph:
    """`tokens` at `positions` go in. The `logits` and `next_token` of the `last_tokens` come out.

    Positions are data, not shapes, so one plan serves every step of a request. The variables are
    the KV caches. A token's row of `block_table` has its sequence's blocks, which are consecutive.
    One row may serve all tokens.
    """
    return _Builder(config, weights).build(progress)


class _Builder:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights, self.dtype = config, weights, weights.dtype
        self.projections, self.graph = Projections(weights, config.float8_block), Graph("Decoder")

    def build(self, progress: Callable[[range], Iterable[int]]) -> Graph:
        g, config, weights = self.graph, self.config, self.weights
        tokens = g.input("tokens", ("tokens",), "int32")
        table, head = "model.embed_tokens.weight", "lm_head.weight"
        # As in transformers, a head that is stored wins over one that is declared tied.
        is_tied = config.tied_embeddings and (table not in weights or head not in weights)
        with g.scope("Embedding"):
            stored = head if is_tied and head in weights else table
            embedding = g.constant(
                table, weights.take(stored, (config.vocab_size, config.hidden_size))
            )
            x = ops.take(embedding, tokens, axis=0)
        with g.scope("Positions"):
            positions = self.positions()
        for layer in progress(range(config.layers)):
            with g.scope("DecoderLayer"):
                x = self.layer(x, layer, positions)
        with g.scope("LmHead"):
            last = self.norm(
                ops.take(x, g.input("last_tokens", ("sequences",), "int32"), 0), "model.norm"
            )
            logits = (
                ops.linear(last, embedding)
                if is_tied
                else self.linear(last, "lm_head", config.vocab_size)
            )
            g.output("logits", logits.reshape(-1))
            g.output("next_token", ops.argmax(logits, 1))
            g.output("top_logit", ops.max(logits, 1))
        weights.refuse_unused(config.layers)
        return g

    def positions(self) -> _Positions:
        g, rope = self.graph, self.config.rope
        positions = g.input("positions", ("tokens",), "int32")
        block_table = g.input("block_table", ("rows", "most_blocks"), "int32")
        pairs = np.arange(rope.size // 2)
        pairs = pairs.repeat(2) if self.config.rotates_neighbours else np.tile(pairs, 2)
        if rope.is_dynamic:
            frequencies = ops.take(
                g.input("rope_frequencies", ("tokens", rope.size // 2), "float32"), pairs, 1
            )
        else:
            frequencies = g.constant("rope_frequencies", rope.frequencies[pairs])
        angles = positions.astype("float32")[:, None] * frequencies
        cos, sin = ops.cos(angles), ops.sin(angles)
        context_lens = positions + np.ones(1, np.int32)
        seq_lens = context_lens[-1:] - positions[:1]
        slots = block_table[:, 0] * np.full(1, self.config.block_size, np.int32) + positions
        if rope.amplitude != 1:
            cos, sin = (x * np.full(1, rope.amplitude, np.float32) for x in (cos, sin))
        # Last, so that the other operators have the same ids in every dtype.
        if self.dtype != np.float32:
            cos, sin = cos.astype(self.dtype), sin.astype(self.dtype)
        return _Positions(slots, cos, sin, seq_lens, block_table, context_lens)

    def layer(self, x: Value, number: int, at: _Positions) -> Value:
        config, prefix = self.config, f"model.layers.{number}"

        def ended(y: Value, name: str) -> Value:
            return (
                self.norm(y, f"{prefix}.post_{name}_layernorm")
                if config.family.norms_results
                else y
            )

        normed, own = self.norm(x, f"{prefix}.input_layernorm"), f"{prefix}.self_attn"
        with self.graph.scope("Attention"):
            if config.latent:
                heads = self.latent_attention(normed, own, at, config.latent)
            else:
                heads = self.attention(normed, own, at, config.windows[number])
            attended = self.linear(heads.reshape("tokens", -1), f"{own}.o_proj", config.hidden_size)
        x = x + ended(attended, "self_attn")
        normed = self.norm(x, f"{prefix}.post_attention_layernorm")
        if config.experts and number in config.experts.layers:
            with self.graph.scope("Moe"):
                mixed = self.mixture(normed, prefix, config.experts)
        else:
            with self.graph.scope("Mlp"):
                mixed = self.feed_forward(normed, f"{prefix}.mlp", config.intermediate_size)
        return x + ended(mixed, "mlp")

    def feed_forward(self, x: Value, prefix: str, width: int) -> Value:
        if self.config.family.has_joined_gate:
            gate, up = ops.split(self.linear(x, f"{prefix}.gate_up_proj", 2 * width), 2, 1)
            gate = ops.silu(gate)
        else:
            gate = ops.silu(self.linear(x, f"{prefix}.gate_proj", width))
            up = self.linear(x, f"{prefix}.up_proj", width)
        return self.linear(gate * up, f"{prefix}.down_proj", self.config.hidden_size)

    def mixture(self, x: Value, layer: str, experts: Experts) -> Value:
        hidden, (module, gate, up, down) = self.config.hidden_size, self.config.family.expert_names
        prefix = f"{layer}.{module}"

        def in_float32(name: str, *shape: int) -> Value:
            name = f"{prefix}.gate.{name}"
            return self.graph.constant(name, self.weights.stored(name, shape).astype("float32"))

        def project(y: Value, name: str, *shape: int) -> Value:
            names = [f"{prefix}.experts.{at}.{name}" for at in range(experts.count)]
            return self.projections.grouped(
                y,
                f"{prefix}.experts.{name}",
                names,
                (shape[0], shape[1]),
                Rows(choices, places, counts),
            )

        logits = ops.linear(x.astype("float32"), in_float32("weight", experts.count, hidden))
        bias = (
            [in_float32("e_score_correction_bias", experts.count)]
            if experts.routing["has_bias"]
            else []
        )
        weights, choices = apply_many("MoeRoute", logits, *bias, **experts.routing)
        rows, places, counts = apply_many("MoeSort", x, choices, experts=experts.count)
        active = ops.silu(project(rows, gate, experts.width, hidden))
        results = project(
            active * project(rows, up, experts.width, hidden), down, hidden, experts.width
        )
        mixed = apply("MoeCombine", results, places, weights)
        if not experts.shared:
            return mixed
        with self.graph.scope("SharedExperts"):
            shared = self.feed_forward(
                x, f"{prefix}.shared_experts", experts.shared * experts.width
            )
        return mixed + shared

    def attention(self, x: Value, prefix: str, at: _Positions, window: int | None) -> Value:
        config, size = self.config, self.config.head_size
        counts = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        query, key, value = (
            self.linear(x, f"{prefix}.{name}_proj", count * size).reshape("tokens", count, size)
            for name, count in counts.items()
        )
        if config.norms_queries_and_keys:
            query, key = self.norm(query, f"{prefix}.q_norm"), self.norm(key, f"{prefix}.k_norm")
        if (cut := config.rope.size) == size:
            query, key = self.rotated(query, key, at)
        else:
            turned = self.rotated(query[..., :cut], key[..., :cut], at)
            query, key = (
                ops.concatenate([a, b[..., cut:]], 2)
                for a, b in zip(turned, (query, key), strict=True)
            )
        keys, values = self.cached(prefix, key, value, at)
        return ops.paged_attention(
            query, keys, values, at.block_table, at.context_lens, window=window, assume_finite=True
        )

    def latent_attention(self, x: Value, prefix: str, at: _Positions, latent: Latent) -> Value:
        """A head's part of `kv_b_proj` is applied to its query and its result, not to the cache."""
        config, rank, plain = self.config, latent.rank, latent.unrotated_size
        heads, size = config.heads, plain + config.head_size
        if latent.query_rank:
            small = self.linear(x, f"{prefix}.q_a_proj", latent.query_rank)
            query = self.linear(
                self.norm(small, f"{prefix}.q_a_layernorm", _LATENT_EPS),
                f"{prefix}.q_b_proj",
                heads * size,
            )
        else:
            query = self.linear(x, f"{prefix}.q_proj", heads * size)
        query = query.reshape("tokens", heads, size)
        both = self.linear(x, f"{prefix}.kv_a_proj_with_mqa", rank + config.head_size)[:, None]
        compressed = self.norm(both[..., :rank], f"{prefix}.kv_a_layernorm", _LATENT_EPS)
        turned_query, turned_key = self.rotated(query[..., plain:], both[..., rank:], at)

        name, shape = f"{prefix}.kv_b_proj", (heads * (plain + latent.value_size), rank)
        stored = self.projections.read(name, shape, False)
        if "bias" in stored.tensors:
            raise UnsupportedError(f"not implemented: {name}.bias")
        whole = stored.dequantized().astype(self.dtype).reshape(heads, -1, rank)
        # A comparison with the float model has to know that these were rounded.
        note = "" if stored.form["form"] == "float" else ", dequantised"
        for_keys = self.graph.constant(f"{name}.weight, for keys{note}", whole[:, :plain])
        for_values = self.graph.constant(f"{name}.weight, for values{note}", whole[:, plain:])
        absorbed = ops.swapaxes(ops.swapaxes(query[..., :plain], 0, 1) @ for_keys, 0, 1)
        key = ops.concatenate([compressed, turned_key], 2)
        # The one cache serves as keys and as values.
        cache, _ = self.cached(prefix, key, key[..., :1], at)
        query, scale = (
            ops.concatenate([absorbed, turned_query], 2),
            config.rope.sharpening / size**0.5,
        )
        mixed = ops.paged_attention(query, cache, cache, at.block_table, at.context_lens, scale)
        return ops.swapaxes(ops.linear(ops.swapaxes(mixed[..., :rank], 0, 1), for_values), 0, 1)

    def rotated(self, query: Value, key: Value, at: _Positions) -> list[Value]:
        query, key = (x.reshape("tokens", -1) for x in (query, key))
        turned = apply_many(
            "Rope",
            query,
            key,
            at.cos,
            at.sin,
            at.seq_lens,
            interleaved=self.config.rotates_neighbours,
            has_equal_pairs=True,
        )
        return [x.reshape("tokens", -1, self.config.rope.size) for x in turned]

    def cached(self, prefix: str, key: Value, value: Value, at: _Positions) -> tuple[Value, Value]:
        def cache(kind: str, x: Value) -> Value:
            shape: Any = (self.config.block_size, *x.shape[1:])
            return self.graph.variable(
                f"{prefix}.{kind}_cache", np.zeros((0, *shape), self.dtype), ("blocks", *shape)
            )

        keys, values = cache("key", key), cache("value", value)
        ops.reshape_and_cache(key, value, keys, values, at.slots)
        return keys, values

    def linear(self, x: Value, name: str, width: int) -> Value:
        has_bias = name.rpartition(".")[2] in self.config.biased
        return self.projections.linear(x, name, (width, _width(x)), has_bias)

    def norm(self, x: Value, name: str, eps: float | None = None) -> Value:
        def vector(kind: str) -> Value:
            return self.graph.constant(
                f"{name}.{kind}", self.weights.take(f"{name}.{kind}", (_width(x),))
            )

        y = ops.rms_norm(x, vector("weight"), eps or self.config.eps)
        # Some ways of smoothing before quantisation add one.
        return y + vector("bias") if self.weights.schemes and f"{name}.bias" in self.weights else y


def _width(x: Value) -> int:
    width = x.shape[-1]
    assert isinstance(width, int)
    return width
