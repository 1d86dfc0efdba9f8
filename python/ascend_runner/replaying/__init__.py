"""Recomputing a dump's operators from their own inputs, to name the one that is wrong."""

from .judging import ReplayedOperator, ReplayedTensor
from .result import Replay, replay

__all__ = ["Replay", "ReplayedOperator", "ReplayedTensor", "replay"]
