"""The graph of a Llama-family decoder. It serves both the prompt and each later step."""

from typing import NamedTuple

import numpy as np

from .. import ops
from .._arrays import DType
from .._graph.graph import Graph
from .._graph.value import Value
from .config import Config
from .weights import Weights

BLOCK_SIZE = 16
"""Positions in one block of the KV cache."""


class _Positions(NamedTuple):
    """What every layer needs to know about where the tokens are."""

    slots: Value
    cos: Value
    sin: Value
    seq_lens: Value
    block_table: Value
    context_lens: Value


def cache_shape(config: Config, blocks: int) -> tuple[int, int, int, int]:
    return blocks, BLOCK_SIZE, config.kv_heads, config.head_size


def build(config: Config, weights: Weights, dtype: DType) -> Graph:
    """`tokens` at consecutive `positions` go in; the last one's `logits` and `next_token` come out.

    Positions are data, not shapes, so one plan serves every step of a request. The variables are
    the KV caches, and the input `block_ids` numbers their blocks in order.
    """
    return _Builder(config, weights, dtype).build()


class _Builder:
    def __init__(self, config: Config, weights: Weights, dtype: DType) -> None:
        self.config, self.weights, self.dtype = config, weights, dtype
        self.graph = Graph("Decoder")

    def build(self) -> Graph:
        g, config = self.graph, self.config
        tokens = g.input("tokens", ("tokens",), "int32")
        table_shape = (config.vocab_size, config.hidden_size)
        with g.scope("Embedding"):
            embedding = self.weight("model.embed_tokens.weight", table_shape)
            x = ops.take(embedding, tokens, axis=0)
        with g.scope("Positions"):
            positions = self.positions()
        for layer in range(config.layers):
            with g.scope("DecoderLayer"):
                x = self.layer(x, f"model.layers.{layer}", positions)
        with g.scope("LmHead"):
            # As in transformers, a head that is stored wins over one that is declared tied.
            is_tied = config.tied_embeddings and "lm_head.weight" not in self.weights
            head = embedding if is_tied else self.weight("lm_head.weight", table_shape)
            logits = ops.linear(self.norm(x[-1:], "model.norm"), head).reshape(-1)
            g.output("logits", logits)
            # msprobe cannot read scalars, so the graph has none.
            g.output("next_token", ops.argmax(logits, keepdims=True))
            g.output("top_logit", ops.max(logits, keepdims=True))
        self.weights.refuse_unused()
        return g

    def positions(self) -> _Positions:
        g = self.graph
        positions = g.input("positions", ("tokens",), "int32")
        block_ids = g.input("block_ids", ("blocks",), "int32")
        frequencies = g.constant("rope_frequencies", np.tile(self.config.inverse_frequencies, 2))
        angles = positions.astype("float32")[:, None] * frequencies
        cos, sin = ops.cos(angles), ops.sin(angles)
        context_lens = positions + np.ones(1, np.int32)
        seq_lens = context_lens[-1:] - positions[:1]
        block_table = ops.broadcast_to(block_ids, ("tokens", "blocks"))
        # Last, so that the other operators have the same ids in every dtype.
        if self.dtype != np.float32:
            cos, sin = cos.astype(self.dtype), sin.astype(self.dtype)
        return _Positions(positions, cos, sin, seq_lens, block_table, context_lens)

    def layer(self, x: Value, prefix: str, positions: _Positions) -> Value:
        normed = self.norm(x, f"{prefix}.input_layernorm")
        with self.graph.scope("Attention"):
            attended = self.attention(normed, f"{prefix}.self_attn", positions)
        x = x + attended
        normed = self.norm(x, f"{prefix}.post_attention_layernorm")
        with self.graph.scope("Mlp"):
            width = self.config.intermediate_size
            gate = ops.silu(self.linear(normed, f"{prefix}.mlp", "gate_proj", width))
            hidden = gate * self.linear(normed, f"{prefix}.mlp", "up_proj", width)
            mixed = self.linear(hidden, f"{prefix}.mlp", "down_proj", self.config.hidden_size)
        return x + mixed

    def attention(self, x: Value, prefix: str, at: _Positions) -> Value:
        config = self.config
        query = self.linear(x, prefix, "q_proj", config.heads * config.head_size)
        key = self.linear(x, prefix, "k_proj", config.kv_heads * config.head_size)
        value = self.linear(x, prefix, "v_proj", config.kv_heads * config.head_size)
        query, key = ops.rope(query, key, at.cos, at.sin, at.seq_lens)
        query, key, value = (v.reshape("tokens", -1, config.head_size) for v in (query, key, value))

        empty = np.zeros(cache_shape(config, 0), self.dtype)
        keys, values = (
            self.graph.variable(f"{prefix}.{kind}_cache", empty, ("blocks", *empty.shape[1:]))
            for kind in ("key", "value")
        )
        ops.reshape_and_cache(key, value, keys, values, at.slots)
        heads = ops.paged_attention(query, keys, values, at.block_table, at.context_lens)
        return self.linear(heads.reshape("tokens", -1), prefix, "o_proj", config.hidden_size)

    def linear(self, x: Value, prefix: str, name: str, width: int) -> Value:
        depth = x.shape[-1]
        assert isinstance(depth, int)
        weight = self.weight(f"{prefix}.{name}.weight", (width, depth))
        has_bias = name in self.config.biased
        bias = self.weight(f"{prefix}.{name}.bias", (width,)) if has_bias else None
        return ops.linear(x, weight, bias)

    def norm(self, x: Value, name: str) -> Value:
        weight = self.weight(f"{name}.weight", (self.config.hidden_size,))
        return ops.rms_norm(x, weight, self.config.eps)

    def weight(self, name: str, shape: tuple[int, ...]) -> Value:
        return self.graph.constant(name, self.weights.take(name, shape))
