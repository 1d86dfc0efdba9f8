"""What a comparison blames."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["input", "weight", "parameter", "operator", "structure", "precision"]


@dataclass(frozen=True, slots=True)
class Cause:
    """One reason why two runs differ by more than rounding."""

    kind: Kind
    op: str
    """The operator's path. For an input or a weight, that of its first reader."""
    name: str | None
    """The tensor, the parameter's key, or the operator's output."""
    reason: str
    where: str = ""
    """In the model's own terms, with the step and the rank."""
    size: float | None = None
    """The error, as a multiple of what rounding explains."""
    pattern: str | None = None
    """Such as `row 3` or `a scale of 1.03`."""
    is_certain: bool = True
    """False if it rests on a jump in the error, because the operator could not be recomputed."""
    repeats: int = 0
    """In how many later steps it occurs again."""
