"""`einsum`, as transposes, sums and matrix products."""

import math
import re
from collections import Counter
from typing import Any

from .._graph.value import Value
from .._native import Error
from . import reductions
from ._operands import Operand, cast, operator, promote
from .elementwise import copy
from .nn import matmul
from .selection import guarded
from .shapes import broadcast_to, length_of, reshape, transpose

Labelled = tuple[Value, str]

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
# The axes that `...` stands for, counted from the right.
_UNNAMED = "76543210"


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks) or not all(map(_TERM.fullmatch, [*terms, result])):
        raise Error(f"given {subscripts!r}, expected one term of letters for each of {len(ranks)}")
    for at, rank in enumerate(ranks):
        spare = max(rank - len(terms[at].replace("...", "")), 0)
        terms[at] = terms[at].replace("...", _UNNAMED[len(_UNNAMED) - spare :])
        if len(terms[at]) != rank:
            raise Error(f"given {subscripts!r}, but operand {at} has {rank} axes")
    counts = Counter("".join(terms))
    unnamed = "".join(label for label in _UNNAMED if label in counts)
    once = "".join(sorted(x for x, count in counts.items() if count == 1 and x.isalpha()))
    result = result.replace("...", unnamed) if arrow else unnamed + once
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise Error(f"given {subscripts!r}, whose result repeats a label or has a new one")
    return terms, result


def _arranged(x: Value, labels: str, order: str) -> Value:
    return x if labels == order else transpose(x, [labels.index(label) for label in order])


def _reduced(x: Value, labels: str, needed: str) -> Labelled:
    """With diagonals for repeated labels, and sums over those that are not needed."""
    for label in labels:
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            others = [axis for axis in range(x.ndim) if axis not in (first, last)]
            n, m = length_of(x, first), length_of(x, last)
            n = guarded(n, n == m, f"equal lengths along the axes labelled {label}")
            lengths = [length_of(x, axis) for axis in others]
            x = reshape(transpose(x, [*others, first, last]), [*lengths, n * n])[..., :: n + 1]
            labels = "".join(labels[axis] for axis in others) + label
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    total = cast(x.graph, reductions.sum(x, summed), x.dtype) if summed else x
    return total, "".join(label for label in labels if label in needed)


def _contracted(a: Labelled, b: Labelled, needed: str) -> Labelled:
    (x, left), (y, right) = _reduced(*a, needed + b[1]), _reduced(*b, needed + a[1])
    batch = "".join(label for label in left if label in right and label in needed)
    inner = "".join(label for label in left if label in right and label not in needed)
    rows, columns = ("".join(c for c in own if c not in batch + inner) for own in (left, right))
    x, y = _arranged(x, left, batch + rows + inner), _arranged(y, right, batch + inner + columns)
    start, middle = len(batch), len(batch + rows)
    xs: list[Any] = [length_of(x, axis) for axis in range(x.ndim)]
    ys: list[Any] = [length_of(y, axis) for axis in range(y.ndim)]
    for at in range(len(inner)):
        # An axis of 1 broadcasts, even where it is summed over.
        if x.shape[middle + at] == 1 != y.shape[start + at]:
            xs[middle + at] = ys[start + at]
            x = broadcast_to(x, xs)
        elif y.shape[start + at] == 1 != x.shape[middle + at]:
            ys[start + at] = xs[middle + at]
            y = broadcast_to(y, ys)
        elif isinstance(n := xs[middle + at], int) and isinstance(m := ys[start + at], int):
            guarded(n, n == m, f"equal lengths along the axes labelled {inner[at]}")

    def matrices(z: Value, lengths: list[Any], cut: int) -> Value:
        if (cut, z.ndim) == (start + 1, start + 2):
            return z
        return reshape(
            z, [*lengths[:start], math.prod(lengths[start:cut]), math.prod(lengths[cut:])]
        )

    product = matmul(matrices(x, xs, middle), matrices(y, ys, start + len(inner)))
    if (len(rows), len(columns)) != (1, 1):
        leading = [length_of(product, axis) for axis in range(start)]
        product = reshape(product, [*leading, *xs[start:middle], *ys[start + len(inner) :]])
    return product, batch + rows + columns


@operator
def einsum(subscripts: str, *operands: Operand) -> Value:
    """As `numpy.einsum`. The operands are multiplied from left to right."""
    if not isinstance(subscripts, str):
        raise Error(f"given {subscripts!r}, expected subscripts such as 'ij,jk->ik'")
    values = promote(*operands)
    terms, result = _parse(subscripts, [x.ndim for x in values])
    so_far = values[0], terms[0]
    for at in range(1, len(values)):
        so_far = _contracted(so_far, (values[at], terms[at]), result + "".join(terms[at + 1 :]))
    y = _arranged(*_reduced(*so_far, result), result)
    return copy(y) if y is values[0] else y
