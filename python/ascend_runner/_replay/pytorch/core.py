"""PyTorch's calls that are one of our operators. They are judged in tiles, and need no torch."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._arrays import as_dtype
from ..._dumps.binfile import StoredTensor
from .. import attending, masks
from ..expected import NotCovered, Part, Reading, Unchecked, wide
from ..norms import Norm
from ..products import Product
from .call import Call, Dialect

Tensor = StoredTensor


def _linear(op: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Reading:
    x = op.read(input)
    product = Product(op, x.reshape(-1, x.shape[-1]), weight, op.optional(bias), True)
    return Reading([(*x.shape[:-1], product.shape[-1])], product.parts(), [product.shape])


def _softmax(op: Call, input: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 3) -> Any:
    if dim is None or not input.shape:
        raise NotCovered(f"{op.type} with no axis is not covered")
    # The input is cast to the dtype that was asked for before anything else.
    op.dtype = as_dtype(op.output().dtype)
    return op.as_ours("Softmax", {"axes": [dim]}, input)


def _layer_norm(
    op: Call,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Reading:
    width, gamma = int(np.prod(normalized_shape)), op.read(weight) if weight else np.ones(1)
    return Norm(
        op, op.source(input), width, eps, gamma, op.optional(bias), is_centred=True
    ).reading()


def _attention(
    op: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Reading:
    if dropout_p:
        raise NotCovered(f"{op.type} with dropout is random")
    # Autocast rounds the operands after the dump has recorded them.
    arrays = [np.array(op.read(x), op.dtype, copy=None, ndmin=3) for x in (query, key, value)]
    *batches, heads, count, depth = arrays[0].shape
    length, width = arrays[2].shape[-2:]
    given = op.optional(attn_mask)
    mask = None if given is None else np.broadcast_to(given, (*batches, heads, count, length))

    def sequence(batch: tuple[int, ...]) -> attending.Sequence:
        def bias(some: slice, rows: Any) -> Any:
            if mask is None:
                return masks.causal(count, length, first=0)(some, rows) if is_causal else 0
            cells = mask[batch][some][:, rows]
            return np.where(cells, 0, -np.inf) if cells.dtype == bool else wide(cells)

        own = (np.broadcast_to(x, (*batches, *x.shape[-3:]))[batch].swapaxes(0, 1) for x in arrays)
        return attending.Sequence(next(own), next(own), next(own), bias)

    def parts() -> Iterator[Part]:
        for at, batch in enumerate(np.ndindex(*batches)):
            for part in attending.attend(
                op, [sequence(batch)], depth**-0.5 if scale is None else scale
            ):
                rows, some, columns = part.box
                box = slice(at, at + 1), some, rows, columns
                yield part.rearranged(box, lambda x: x.swapaxes(0, 1)[None])

    grid = math.prod(batches), heads, count, width
    return Reading([(*query.shape[:-1], width)], parts(), [grid])


def _embedding(
    op: Call,
    input: Tensor,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    *_: Any,
    **__: Any,
) -> Reading:
    """Only the rows that it picks are read."""
    op.only(max_norm=(max_norm, None))
    table, picked = op.source(weight), op.read(input).ravel().tolist()
    if not 0 <= min(picked) <= max(picked) < table.shape[0]:
        raise Unchecked(f"its indices go from {min(picked)} to {max(picked)}, past {weight}")
    row = slice(0, table.shape[1])
    parts = (Part((slice(at, at + 1), row), table[x : x + 1, :]) for at, x in enumerate(picked))
    return Reading([(*input.shape, table.shape[1])], parts, [(len(picked), table.shape[1])])


def _cast(op: Call, input: Tensor, *_: Any, **__: Any) -> Any:
    """The dump often lacks the dtype that was asked for, so it is taken from the output."""
    return op.as_ours("Cast", {}, input)


def _dropout(
    op: Call, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if training and p:
        raise NotCovered(f"{op.type} is random")
    return op.as_ours("Identity", {}, input)


_CASTS = "to type type_as float half bfloat16 double long int short char byte bool"
DIALECT: dict[str, Dialect] = {
    **{f"Tensor.{name}": _cast for name in _CASTS.split()},
    **{f"{owner}.softmax": _softmax for owner in ("Functional", "Tensor", "Torch")},
    **{f"{owner}.layer_norm": _layer_norm for owner in ("Functional", "Torch")},
    **{f"Functional.dropout{rank}": _dropout for rank in ("", "1d", "2d", "3d")},
    "Functional.embedding": _embedding,
    "Functional.linear": _linear,
    "Functional.scaled_dot_product_attention": _attention,
}
