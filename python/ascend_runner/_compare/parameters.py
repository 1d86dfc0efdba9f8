"""The parameters in which two operators differ."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .evidence import Node
from .rounding import FLOAT16_EPS, MASKED, RUINED

_SECTIONS = {1: "normParam", 2: "preNormParam", 3: "postNormParam"}
# They say which dtype or which members an operator has, and not what it computes.
_INCIDENTAL = re.compile(
    r"(.*\.)?(outTensorType|outDataType|fused|dtype|device|precisionMode|inplace|_stacklevel)"
)
# Two sides may say the same with other values, so these matter only if the result changes.
_OF_FORM = re.compile(r"(.*\.)?(transpose.*|offsets|size|axis|axes|.*Dim|dim|keepDims|begin.*Axis)")
_FLOAT32_PRINTED = 1e-5
_FLOAT16_SMALLEST = 2.0**-24
_LIMITS = 2.0**-7, 2.0**-10, 2.0**-23, 2.0**-14, 2.0**-126, 65504.0, 3.38953e38, 3.40282e38
"""The epsilons, smallest and largest numbers of bfloat16, float16 and float32."""


class Change(NamedTuple):
    key: str
    golden: Any
    target: Any
    is_decisive: bool
    """Whether it is a cause even if the result does not show it."""

    @property
    def may_be_size(self) -> bool:
        return "." not in self.key and not isinstance(self.target, float)

    def __str__(self) -> str:
        golden, target = ("absent" if x is ... else json.dumps(x)[:80] for x in self[1:3])
        return f"{self.key} is {target}, but {golden} in the golden dump"


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield path, value
        return
    layer = value.get("layerType")
    unused = {name for kind, name in _SECTIONS.items() if kind != layer and layer in [*_SECTIONS]}
    for key, inner in value.items():
        if key not in unused:
            yield from _flat(inner, f"{path}.{key}" if path else key)


def _are_same(a: Any, b: Any, eps: float) -> bool:
    """A model that was converted to a dtype of that `eps` has had its numbers rounded too."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_are_same(x, y, eps) for x, y in zip(a, b, strict=True))
    if isinstance(a, float | int) and isinstance(b, float | int) and float in (type(a), type(b)):
        tiny = _FLOAT16_SMALLEST if eps == FLOAT16_EPS else 0
        is_near = math.isclose(a, b, rel_tol=max(_FLOAT32_PRINTED, eps), abs_tol=tiny)
        return is_near or (a != a and b != b) or max(a, b) <= MASKED
    return bool(a == b)


def _arguments(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A PyTorch call's, by keys such as `args.1` or `eps`, without its tensors."""
    match value:
        case {"float": str(text)}:
            yield path, float(text)
        case {"tensor": _} | {"dtype": str()} | None:
            pass
        case dict() | list() if path in ("", "args", "kwargs"):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _arguments(inner, f"args.{key}" if path == "args" else str(key))
        case _:
            yield path, value


def _is_limit(number: float) -> bool:
    """Models ask `finfo` for such numbers, which differ by dtype."""
    return any(math.isclose(abs(number), x, rel_tol=_FLOAT32_PRINTED) for x in _LIMITS)


def _is_decisive_argument(a: Any, b: Any) -> bool:
    """Sizes and flags may say the same in other ways, and a float may come from `.item()`."""
    if isinstance(a, float) and isinstance(b, float):
        return not math.isclose(a, b, rel_tol=RUINED) and not (_is_limit(a) and _is_limit(b))
    return isinstance(a, str) and isinstance(b, str) and ":" not in a + b


def _pairs(node: Node, sides: list[Any]) -> list[tuple[str, Any, Any]]:
    golden, target = (dict((_arguments if node.is_torch else _flat)(side)) for side in sides)
    if node.is_remade or golden.get("layerType") != target.get("layerType"):
        # Of operators that were fused differently, or of norms of two types, only these compare.
        keys = [[key for key in side if key.endswith(".epsilon")] for side in (golden, target)]
        return [(b, golden[a], target[b]) for a, b in zip(*keys, strict=False)]
    return [(key, golden.get(key, ...), target.get(key, ...)) for key in target | golden]


def changes(node: Node, eps: float) -> list[Change]:
    def is_decisive(key: str, a: Any, b: Any) -> bool:
        if node.is_torch:
            return _is_decisive_argument(a, b)
        return ... not in (a, b) and not _OF_FORM.fullmatch(key)

    try:
        return [
            Change(key, a, b, is_decisive(key, a, b))
            for key, a, b in _pairs(
                node, [json.loads(text) for text in node.params or ("{}", "{}")]
            )
            if not _are_same(a, b, eps) and not _INCIDENTAL.fullmatch(key)
        ]
    except (ValueError, RecursionError, OverflowError):
        return [Change("op_param.json", "unreadable", "unreadable", False)]
