"""Comparing two dumps, and naming the cause of their difference."""

from .cause import Cause
from .comparison import ComparedTensor, Comparison, compare

__all__ = ["Cause", "ComparedTensor", "Comparison", "compare"]
