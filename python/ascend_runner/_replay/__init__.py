"""Recomputing a dump's operators from their own inputs, to name the one that is wrong."""

from .judging import ReplayedOperator
from .result import Replay, replay
from .tally import ReplayedTensor

__all__ = ["Replay", "ReplayedOperator", "ReplayedTensor", "replay"]
