"""Users' own operators: tiled kernels, AI CPU kernels, operators in Python, and copies."""

from .base import CustomOperator
from .copies import copy
from .kernels import AICpuKernel, TiledKernel, Tiling, include_dir
from .python import Operator
from .specs import AtMost, Port, TensorSpec

__all__ = [
    "AICpuKernel",
    "AtMost",
    "CustomOperator",
    "Operator",
    "Port",
    "TensorSpec",
    "TiledKernel",
    "Tiling",
    "copy",
    "include_dir",
]
