"""The planner's memory arithmetic, for use on its own."""

from ._native import align, pack, stream_offsets

__all__ = ["align", "pack", "stream_offsets"]
