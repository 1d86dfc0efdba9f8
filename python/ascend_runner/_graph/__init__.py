"""Graphs as they are written, and their values."""
