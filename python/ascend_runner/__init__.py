"""Run operator graphs for Huawei Ascend NPUs, and find the operator that went wrong."""

from . import memory, ops
from ._native import VERSION as __version__
from ._native import (
    Binding,
    Error,
    Plan,
    Run,
    Task,
    Tensor,
    UnsupportedError,
    empty,
    from_dlpack,
    tensor,
)
from .binfile import StoredTensor, load, save
from .diagnosis import Diagnosis, doctor
from .dumping import Dump, dump
from .graph import Graph
from .models import Decoder, Generation, generate
from .onnx_import import from_onnx
from .profiling import Profile, TaskRecord, profile
from .runner import Node, Runner, Stats
from .value import Value

__all__ = [
    "Binding",
    "Decoder",
    "Diagnosis",
    "Dump",
    "Error",
    "Generation",
    "Graph",
    "Node",
    "Plan",
    "Profile",
    "Run",
    "Runner",
    "Stats",
    "StoredTensor",
    "Task",
    "TaskRecord",
    "Tensor",
    "UnsupportedError",
    "Value",
    "__version__",
    "doctor",
    "dump",
    "empty",
    "from_dlpack",
    "from_onnx",
    "generate",
    "load",
    "memory",
    "ops",
    "profile",
    "save",
    "tensor",
]
