"""Fused tensor-core operators for PyTorch inference on NVIDIA Hopper."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warploom.calibration.api import calibrate
    from warploom.comm.api import Communicator, local_ranks
    from warploom.comm.faults import CommunicatorError
    from warploom.cudagraphs.api import graphed
    from warploom.engine.api import Engine
    from warploom.formats.api import QuantizedWeight, quantize, sparsify
    from warploom.formats.files import load_weights, save_weights
    from warploom.ops.attention.dense import attention
    from warploom.ops.attention.paged import append_kv, paged_attention
    from warploom.ops.attention.rope import Rope
    from warploom.ops.conv.api import conv2d
    from warploom.ops.linear.api import linear
    from warploom.ops.lstm.module import LSTM
    from warploom.ops.moe.api import grouped_linear, moe, route
    from warploom.ops.norm.api import Norm
    from warploom.ops.voxels.api import sparse_conv3d
    from warploom.ops.voxels.map import VoxelMap, voxel_map
    from warploom.patching.api import compare, optimize, restore
    from warploom.runtime.counters import FallbackError, FallbackWarning, stats
    from warploom.runtime.groups import ComputeGroup, compute_groups
    from warploom.runtime.settings import configure

__version__ = "0.1.0"
__all__ = [
    "LSTM",
    "Communicator",
    "CommunicatorError",
    "ComputeGroup",
    "Engine",
    "FallbackError",
    "FallbackWarning",
    "Norm",
    "QuantizedWeight",
    "Rope",
    "VoxelMap",
    "append_kv",
    "attention",
    "calibrate",
    "compare",
    "compute_groups",
    "configure",
    "conv2d",
    "graphed",
    "grouped_linear",
    "linear",
    "load_weights",
    "local_ranks",
    "moe",
    "optimize",
    "paged_attention",
    "quantize",
    "restore",
    "route",
    "save_weights",
    "sparse_conv3d",
    "sparsify",
    "stats",
    "voxel_map",
]

# Names load on first use, so that importing the package needs no torch, makes no CUDA call and writes no file.
_HOMES = {
    "Communicator": "comm.api",
    "CommunicatorError": "comm.faults",
    "ComputeGroup": "runtime.groups",
    "Engine": "engine.api",
    "FallbackError": "runtime.counters",
    "FallbackWarning": "runtime.counters",
    "LSTM": "ops.lstm.module",
    "Norm": "ops.norm.api",
    "QuantizedWeight": "formats.api",
    "Rope": "ops.attention.rope",
    "VoxelMap": "ops.voxels.map",
    "append_kv": "ops.attention.paged",
    "attention": "ops.attention.dense",
    "calibrate": "calibration.api",
    "compare": "patching.api",
    "compute_groups": "runtime.groups",
    "configure": "runtime.settings",
    "conv2d": "ops.conv.api",
    "graphed": "cudagraphs.api",
    "grouped_linear": "ops.moe.api",
    "linear": "ops.linear.api",
    "load_weights": "formats.files",
    "local_ranks": "comm.api",
    "moe": "ops.moe.api",
    "optimize": "patching.api",
    "paged_attention": "ops.attention.paged",
    "quantize": "formats.api",
    "restore": "patching.api",
    "route": "ops.moe.api",
    "save_weights": "formats.files",
    "sparse_conv3d": "ops.voxels.api",
    "sparsify": "formats.api",
    "stats": "runtime.counters",
    "voxel_map": "ops.voxels.map",
}


def __getattr__(name: str) -> Any:
    if name in ("pipeline", "planner"):
        return import_module(f"warploom.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'warploom' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"warploom.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
