"""Replaying the calls in msprobe's dumps of PyTorch."""

from .records import call_of
from .running import NEEDS_TORCH

__all__ = ["NEEDS_TORCH", "call_of"]
