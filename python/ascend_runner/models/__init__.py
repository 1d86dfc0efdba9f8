"""Decoder language models. Their libraries (the `models` extra) are imported on first use."""

from .decoder import DTYPES, Decoder, Generation, generate

__all__ = ["DTYPES", "Decoder", "Generation", "generate"]
