"""`wl.sparse_conv3d`: a GEMM whose rows are gathered through a map."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated

import torch
from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.conv.plan import plan_gathered
from warploom.ops.dispatch import dispatch
from warploom.ops.fields import Eager
from warploom.ops.op import op
from warploom.ops.voxels import reference
from warploom.ops.voxels.map import VoxelMap
from warploom.runtime import checks
from warploom.runtime.arguments import TensorMap
from warploom.runtime.checks import FLOATS, check_axes, check_shape, check_tensor
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner, RunnerCache
from warploom.runtime.plan import Plan
from warploom.runtime.target import Target

_NUMBERS = 0.0, 1.0, 1.0  # the dense convolution's eps and scales, none of which applies
_plan = lru_cache(maxsize=1024)(plan_gathered)
_bound = RunnerCache()  # each plan's first runner, which keeps it alive and has its arguments packed


def sparse_conv3d(features: Tensor, voxels: VoxelMap, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """conv3d of a grid that is zero but for some voxels, as [m, K]: one row for each of `voxels.coordinates`.

    features: [n, C], one row for each of the coordinates that `wl.voxel_map` was given, with any strides.
    weight: [K, C, depth, height, width], as in conv3d, with any strides.
    bias: [K], of the features' dtype or fp32.
    """
    if not isinstance(voxels, VoxelMap):
        raise TypeError(f"voxels must be what wl.voxel_map returns, not {type(voxels).__name__}")
    padded = dispatch(SparseConvCall(features, voxels._table, weight, bias, voxels._inputs, voxels._size))
    return padded[: voxels._coordinates.shape[0]]


@op("sparse_conv3d")
class SparseConvCall(Call):
    features: Tensor
    neighbours: Annotated[Tensor, "voxels"]
    weight: Tensor
    bias: Tensor | None
    # The voxels and the kernel_size that the map was made for. Without them it may name any row.
    inputs: Eager[int | None] = None
    size: Eager[tuple[int, ...] | None] = None

    def check(self) -> None:
        features, neighbours, weight = self.features, self.neighbours, self.weight
        check_tensor("features", features, FLOATS)
        check_axes("features", features, "n", "C")
        check_tensor("voxels", neighbours, (torch.int32,), features.device, "features")
        if self.inputs is not None and features.shape[0] != self.inputs:
            raise ValueError(f"features has {features.shape[0]} rows, but the map was made from {self.inputs} voxels")
        check_tensor("weight", weight, (features.dtype,), features.device, "features")
        check_axes("weight", weight, "K", "C", "depth", "height", "width")
        if self.size is not None:
            check_shape("weight", weight, (*weight.shape[:2], *self.size), "K, C and the map's kernel_size")
        if features.shape[1] != weight.shape[1]:
            raise ValueError(f"features has {features.shape[1]} channels, but weight takes {weight.shape[1]}")
        check_axes("voxels", neighbours, "taps", "m")
        check_shape("voxels", neighbours, (math.prod(weight.shape[2:]), neighbours.shape[1]), "a row for each tap")
        if self.bias is not None:
            check_tensor("bias", self.bias, (features.dtype, torch.float32), features.device, "features")
            check_shape("bias", self.bias, weight.shape[:1], "one value for each filter")

    def check_limits(self) -> None:
        checks.check_matrix_extents("features", self.features)
        checks.check_extent("voxels", self.neighbours.shape[1], "outputs")
        checks.check_extent("weight", self.weight.shape[0], "filters")
        checks.check_extent("weight", math.prod(self.weight.shape[1:]), "values in each filter")

    def fallback_reason(self) -> str | None:
        apart = self.neighbours.shape[1] > 1 and self.neighbours.stride(1) != 1
        return "the map's rows are not contiguous" if apart else None

    def plan(self, target: Target, every_size: bool = False) -> Plan:
        if not self.features.numel():
            return Plan(())
        features, *others = self.layouts().tensors()
        if self.inputs and self.inputs > 1 and TensorMap.can_address_axes(features):
            # Unless features are packed, their number only bounds the indices, and any bound above it will do.
            features = features._replace(shape=(1 << (self.inputs - 1).bit_length(), features.shape[1]))
        return _plan((features, *others), self.result_layout(), target, every_size)

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        return self.plan(target, every_size=True).kernels

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.neighbours.shape[1], self.weight.shape[0]), self.features.dtype

    def reference(self) -> Tensor:
        return reference.sparse_conv3d(*self.tensors())

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        if runner.plan.launches:
            key = id(runner.plan), runner.index
            return (_bound.runners.get(key) or _bound.add(key, runner)).run(addresses, _NUMBERS, None)
        return self.empty().zero_() if self.bias is None else self.empty().copy_(self.bias)  # a sum of nothing
