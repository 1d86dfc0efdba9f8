"""Checked values of a `config.json`."""

from typing import Any, TypeVar

from .._native import Error

T = TypeVar("T", int, float, bool)


def field(raw: dict[str, Any], key: str, kind: type[T], default: T | None = None) -> T:
    """A number has to be above 0, unless its default is 0."""
    value: Any = default if raw.get(key) is None else raw[key]
    if kind is bool and isinstance(value, bool):
        return kind(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if (
        kind is not bool
        and is_number
        and (0 < value < 2**63 or value == default)
        and kind(value) == value
    ):
        return kind(value)
    expected = {bool: "true or false", int: "a positive integer", float: "a positive number"}[kind]
    raise Error(f"{key} is {'missing' if value is None else repr(value)}, expected {expected}")
