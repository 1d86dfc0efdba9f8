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
from .binfile import Statistics, StoredTensor, load, save, to_format
from .comparison import ComparedTensor, Comparison, compare
from .conversion import convert
from .custom import (
    AICpuKernel,
    AtMost,
    CustomOperator,
    Operator,
    Port,
    TensorSpec,
    TiledKernel,
    Tiling,
    copy,
    include_dir,
)
from .diagnosis import Diagnosis, doctor
from .dumping import Dump, dump
from .graph import Graph
from .models import Decoder, Generation, generate
from .onnx_import import from_onnx
from .profiling import Profile, TaskRecord, profile
from .replaying import Replay, ReplayedOperator, ReplayedTensor, replay
from .reproducer import Reproducer
from .runner import Node, Runner, Stats
from .stored_dump import DumpedOperator, DumpedTensor, StoredDump, load_op, open_dump
from .value import Value
from .watching import FlightRecorder, Incident, Watch, dump_faults, flight_recorder, watch_overflow

__all__ = [
    "AICpuKernel",
    "AtMost",
    "Binding",
    "ComparedTensor",
    "Comparison",
    "CustomOperator",
    "Decoder",
    "Diagnosis",
    "Dump",
    "DumpedOperator",
    "DumpedTensor",
    "Error",
    "FlightRecorder",
    "Generation",
    "Graph",
    "Incident",
    "Node",
    "Operator",
    "Plan",
    "Port",
    "Profile",
    "Replay",
    "ReplayedOperator",
    "ReplayedTensor",
    "Reproducer",
    "Run",
    "Runner",
    "Statistics",
    "Stats",
    "StoredDump",
    "StoredTensor",
    "Task",
    "TaskRecord",
    "Tensor",
    "TensorSpec",
    "TiledKernel",
    "Tiling",
    "UnsupportedError",
    "Value",
    "Watch",
    "__version__",
    "compare",
    "convert",
    "copy",
    "doctor",
    "dump",
    "dump_faults",
    "empty",
    "flight_recorder",
    "from_dlpack",
    "from_onnx",
    "generate",
    "include_dir",
    "load",
    "load_op",
    "memory",
    "open_dump",
    "ops",
    "profile",
    "replay",
    "save",
    "tensor",
    "to_format",
    "watch_overflow",
]
