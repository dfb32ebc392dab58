"""Fused tensor-core operators for PyTorch inference on NVIDIA Hopper."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that importing the package needs no torch, makes no CUDA call and writes no file.
_EXPORTS = {
    "calibration.api": ("calibrate",),
    "comm.api": ("Communicator", "local_ranks"),
    "comm.faults": ("CommunicatorError",),
    "cudagraphs.api": ("graphed",),
    "engine.api": ("Engine",),
    "formats.api": ("QuantizedWeight", "quantize", "sparsify"),
    "formats.files": ("load_weights", "save_weights"),
    "ops.attention.dense": ("attention",),
    "ops.attention.paged": ("append_kv", "paged_attention"),
    "ops.attention.rope": ("Rope",),
    "ops.conv.api": ("conv2d",),
    "ops.linear.api": ("linear",),
    "ops.lstm.module": ("LSTM",),
    "ops.moe.api": ("grouped_linear", "moe", "route"),
    "ops.norm.api": ("Norm",),
    "ops.voxels.api": ("sparse_conv3d",),
    "ops.voxels.map": ("VoxelMap", "voxel_map"),
    "patching.api": ("compare", "optimize", "restore"),
    "runtime.counters": ("FallbackError", "FallbackWarning", "stats"),
    "runtime.groups": ("ComputeGroup", "compute_groups"),
    "runtime.settings": ("configure",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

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
else:
    __all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("pipeline", "planner"):
        return import_module(f"warploom.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'warploom' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"warploom.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
