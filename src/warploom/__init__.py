"""Fused tensor-core operators for PyTorch inference on NVIDIA Hopper."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that importing the package needs no torch, makes no CUDA call and writes no file.
if TYPE_CHECKING:  # `as` marks a name as public
    from warploom.calibration.api import calibrate as calibrate
    from warploom.comm.api import Communicator as Communicator, local_ranks as local_ranks
    from warploom.comm.faults import CommunicatorError as CommunicatorError
    from warploom.cudagraphs.api import graphed as graphed
    from warploom.engine.api import Engine as Engine
    from warploom.formats.api import QuantizedWeight as QuantizedWeight, quantize as quantize, sparsify as sparsify
    from warploom.formats.files import load_weights as load_weights, save_weights as save_weights
    from warploom.ops.attention.dense import attention as attention
    from warploom.ops.attention.paged import append_kv as append_kv, paged_attention as paged_attention
    from warploom.ops.attention.rope import Rope as Rope
    from warploom.ops.conv.api import conv2d as conv2d
    from warploom.ops.delta.api import gated_delta_net as gated_delta_net
    from warploom.ops.linear.api import linear as linear
    from warploom.ops.lstm.module import LSTM as LSTM
    from warploom.ops.moe.api import grouped_linear as grouped_linear, moe as moe, route as route
    from warploom.ops.norm.api import Norm as Norm
    from warploom.ops.voxels.api import sparse_conv3d as sparse_conv3d
    from warploom.ops.voxels.map import VoxelMap as VoxelMap, voxel_map as voxel_map
    from warploom.patching.api import compare as compare, optimize as optimize, restore as restore
    from warploom.runtime.counters import (
        FallbackError as FallbackError,
        FallbackWarning as FallbackWarning,
        stats as stats,
    )
    from warploom.runtime.groups import ComputeGroup as ComputeGroup, compute_groups as compute_groups
    from warploom.runtime.settings import configure as configure

# Read from the imports above, as in Scientific Python's SPEC 1, so that there is one list.
_IMPORTS = [node for node in ast.walk(ast.parse(Path(__file__).read_bytes())) if isinstance(node, ast.ImportFrom)]
_HOMES = {alias.name: str(node.module) for node in _IMPORTS for alias in node.names if alias.asname}
if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("pipeline", "planner"):
        return import_module(f"warploom.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'warploom' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
