"""Rotary embeddings."""

from typing import Any

from .. import ops
from ..value import Value
from .recorded import Expected, Outputs, Recorded, Unchecked, size


def _rotated(query: Value, key: Value, cos: Value, sin: Value, interleaved: bool) -> Any:
    cos, sin = cos.astype(query.dtype), sin.astype(query.dtype)
    return ops.rope(query, key, cos, sin, interleaved=interleaved)


def rope(op: Recorded) -> Outputs:
    *heads, cos, sin, _ = op.arrays("q", "k", "cos", "sin", len(op.inputs) != 4 and "seqLen")
    width, coefficient = cos.shape[-1], op.param("rotaryCoeff", 4)
    tokens = cos.size // width
    if coefficient not in (2, 4, width) or width % coefficient:
        raise Unchecked(f"{op.type} with rotaryCoeff={coefficient} for {width} is not covered")
    if any(x.ndim > 2 and x.shape[-1] != width for x in heads):
        raise Unchecked(f"its cos is {width} wide, which is not the size of a head")
    # With 4, each half of a head is rotated like a token of its own.
    parts = 2 if coefficient == 4 else 1
    split = [x.reshape(tokens, x.size // max(cos.size, 1), parts, width // parts) for x in heads]
    rows = [x.swapaxes(1, 2).reshape(tokens * parts, x.shape[1] * x.shape[3]) for x in split]
    tables = [x.reshape(tokens * parts, width // parts) for x in (cos, sin)]
    results = op.run(_rotated, *rows, *tables, interleaved=coefficient not in (2, 4))

    def expected(x: Any, halves: Any, result: Any) -> Expected:
        def slack() -> Any:
            pairs = size(x).reshape(tokens, -1, coefficient // 2, 2, width // coefficient)
            own, partner = (y.reshape(tokens, -1, width) for y in (pairs, pairs[..., ::-1, :]))
            factors = [size(y).reshape(tokens, 1, width) for y in (cos, sin)]
            return (op.eps / 2 * (own * factors[0] + partner * factors[1])).reshape(x.shape)

        value = result.reshape(halves.swapaxes(1, 2).shape).swapaxes(1, 2).reshape(x.shape)
        return Expected(value, 1, slack)

    return list(map(expected, heads, split, results))
