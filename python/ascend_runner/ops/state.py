"""Operators that update variables in place. Later operators, and later runs, see the update."""

from .._graph.value import Value
from ._operands import Operand, apply, apply_many, as_value, operator, value_of
from .shapes import broadcast_to, index_value


@operator
def assign(variable: Value, value: Operand) -> Value:
    """Overwrite `variable` with a value of its dtype and shape, or with a scalar. Returns it."""
    new = as_value(value_of(variable).graph, value, variable.dtype)
    if new.ndim == 0 and variable.ndim > 0:
        new = broadcast_to(new, [-1 if dim is None else dim for dim in variable.shape])
    return apply("Assign", variable, new)


@operator
def index_copy(variable: Value, indices: Operand, values: Operand, axis: int = 0) -> Value:
    """Overwrite the positions `indices` along `axis` of `variable`. Returns it."""
    positions = index_value(value_of(variable), indices)
    new = as_value(variable.graph, values, variable.dtype)
    return apply("IndexCopy", variable, positions, new, axis=axis)


@operator
def reshape_and_cache(
    key: Operand, value: Operand, key_cache: Value, value_cache: Value, slots: Operand
) -> tuple[Value, Value]:
    """Store `[tokens, KV heads, head size]` keys and values in paged caches. Returns the caches.

    A token goes to block `slot // block size`, row `slot % block size`. A negative slot is skipped.
    """
    keys, values = apply_many("ReshapeAndCache", key, value, key_cache, value_cache, slots)
    return keys, values
