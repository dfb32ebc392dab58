"""`wl.voxel_map`: which voxels lie under each window of a sparse convolution."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom.ops import fallback
from warploom.ops.voxels import build, reference
from warploom.ops.voxels.window import Triple, Window, window_of
from warploom.runtime import checks
from warploom.runtime.launch import signature
from warploom.runtime.plan import dry_runs
from warploom.torch_private.tracing import readable

_FEW = 1024  # outputs, whose counts recur by themselves
_WIDTH_BITS = 5  # that are kept of a larger count, which wastes under a sixteenth


class VoxelMap:
    """What `wl.voxel_map` returns. It serves any number of `wl.sparse_conv3d` calls, with any channels and dtype."""

    _coordinates: Tensor
    _table: Tensor  # int32 [taps, outputs and then any padding]: the input's row, or -1
    _inputs: int
    _size: Triple

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("a VoxelMap is made by wl.voxel_map(coordinates, kernel_size)")

    @classmethod
    def _of(cls, coordinates: Tensor, table: Tensor, inputs: int, size: Triple) -> Self:
        voxels = object.__new__(cls)
        voxels._coordinates, voxels._table, voxels._inputs, voxels._size = coordinates, table, inputs, size
        return voxels

    @property
    def coordinates(self) -> Tensor:
        """The batch, z, y and x of each row of the convolution's result, [m, 4]."""
        return self._coordinates

    @property
    def _neighbours(self) -> Tensor:
        return self._table[:, : len(self._coordinates)]

    def __repr__(self) -> str:
        sizes = f"{self._inputs} voxels to {len(self._coordinates)}, kernel_size={self._size}"
        return f"<VoxelMap of {sizes}, on {self._coordinates.device}>"


def voxel_map(
    coordinates: Tensor,
    kernel_size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | None = None,
    shape: int | Sequence[int] | None = None,
) -> VoxelMap:
    """Find each output's neighbours, for `wl.sparse_conv3d`. It takes a snapshot, and waits once for the GPU.

    At stride 1 the outputs are the input's sites, in its order. At any other, they are the sites of conv3d's result
    whose window holds a voxel, sorted by batch, z, y and x.

    coordinates: integers [n, 4] of batch, z, y and x, with any strides. Each is from 0 to 2**30 - 1, and rows differ.
    kernel_size, stride, padding: as in conv3d, one number or three. padding is (kernel_size - 1) // 2 unless given.
    shape: the grid's depth, height and width, which also bound strided outputs. Without it the grid has no far end.
    """
    if torch.compiler.is_dynamo_compiling():  # the sizes depend on the values, so this runs between graphs
        return torch.compiler.disable(voxel_map)(coordinates, kernel_size, stride=stride, padding=padding, shape=shape)
    window = window_of(kernel_size, stride, padding, shape)
    _check(coordinates, window)
    if not len(coordinates):
        outputs, neighbours = coordinates.new_empty(0, 4), coordinates.new_empty(window.taps, 0, dtype=torch.int32)
    elif fallback.has_kernel("voxel_map", coordinates, bool(signature([coordinates], [])), dtypes=checks.INDICES):
        outputs, neighbours = build.voxel_map(coordinates, window)
    else:
        for plan in build.plan_map(coordinates.dtype, window, dry_runs[-1].target) if dry_runs else ():
            dry_runs[-1].kernels.update(plan.kernels)
        outputs, neighbours = reference.voxel_map(coordinates, window)
    return VoxelMap._of(outputs.to(coordinates.dtype), _padded(neighbours), len(coordinates), window.size)


def _padded(neighbours: Tensor) -> Tensor:
    """With outputs that have no neighbours, so that clouds of about the same size share a convolution's plan."""
    count = neighbours.shape[1]
    extra = -count % (1 << count.bit_length() - _WIDTH_BITS) if count > _FEW else 0
    return F.pad(neighbours, (0, extra), value=-1) if extra else neighbours


def _check(coordinates: Tensor, window: Window) -> None:
    checks.check_tensor("coordinates", coordinates, checks.INDICES)
    if coordinates.dim() != 2 or coordinates.shape[1] != 4:
        raise ValueError(f"coordinates has shape {list(coordinates.shape)}, but must be [n, 4] (batch, z, y, x)")
    if not readable(coordinates):
        raise RuntimeError(
            "voxel_map reads the values of coordinates, which it cannot do during CUDA graph capture, during export or "
            "another trace, or on the meta device; build the map beforehand"
        )
    if len(coordinates) > (most := build.MOST_SITES // build.most_outputs(1, window)):
        raise ValueError(f"coordinates has {len(coordinates)} rows, above the limit of {most} for this window")
