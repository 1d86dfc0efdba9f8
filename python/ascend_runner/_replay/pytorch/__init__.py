"""Replaying the calls in msprobe's dumps of PyTorch."""

from .records import call_of

__all__ = ["call_of"]
