"""ONNX models as graphs."""

from __future__ import annotations

from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from ..._graph.graph import Graph
from ..._native import Error

if TYPE_CHECKING:
    from onnx import ModelProto


def from_onnx(model: str | PathLike[str] | ModelProto) -> Graph:
    """The graph of an ONNX file or model, with its initializers as constants.

    One `UnsupportedError` lists every operator, attribute and type that is not implemented.
    """
    return read_model(model)[0]


def read_model(model: str | PathLike[str] | ModelProto) -> tuple[Graph, set[Path]]:
    """As `from_onnx`, with the model's files of external data."""
    if find_spec("onnx") is None:
        raise Error("ONNX models need the onnx package: pip install 'ascend-runner[onnx]'")
    from .loading import import_model

    return import_model(model)
