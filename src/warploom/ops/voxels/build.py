"""Builds a map on the GPU."""

import math

import torch
from torch import Tensor

from warploom.ops.voxels.plan import COUNT, FAULT, STATUS, Operands, plan_map
from warploom.ops.voxels.sites import check_sites, scan_order
from warploom.ops.voxels.window import Window
from warploom.runtime.launch import Runner, RunnerCache
from warploom.runtime.target import describe

SLOTS_A_SITE = 4  # most lookups miss, and a miss reads on to the first empty slot
SLOTS_A_CLAIM = 2  # and most claims repeat another, or are void
MOST_SITES = 2**31 // SLOTS_A_SITE
_cache = RunnerCache()


def _run(stage: int, operands: Operands, window: Window, out: Tensor) -> None:
    dtype, device = operands.coordinates.dtype, describe(out.get_device())
    key = stage, dtype, window, device, out.device
    runner = _cache.runners.get(key) or _cache.add(
        key, Runner(plan_map(dtype, window, device)[stage], out.device, (), out.dtype)
    )
    runner([item.data_ptr() if isinstance(item, Tensor) else item for item in operands], (), out)


def most_outputs(inputs: int, window: Window) -> int:
    return inputs * math.prod(window.reach) if window.strided else inputs


def voxel_map(coordinates: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """As the reference's, for at least one voxel."""
    inputs, (row_stride, column_stride) = len(coordinates), coordinates.stride()
    claim_count = most_outputs(inputs, window) if window.strided else 0
    words = len(STATUS), SLOTS_A_SITE * inputs, SLOTS_A_CLAIM * claim_count
    status, table, claims = torch.zeros(sum(words), dtype=torch.int32, device=coordinates.device).split(words)
    sites = table.new_empty(inputs, 4)
    outputs = table.new_empty(claim_count, 4) if window.strided else sites
    tables = table, len(table), claims, len(claims)
    operands = Operands(coordinates, row_stride, column_stride, inputs, sites, status, *tables, outputs)
    _run(0, operands, window, status)

    report = status.tolist()
    if report[FAULT]:
        check_sites(coordinates, window)  # the kernels meet faults in no fixed order, and this names the first
        raise RuntimeError("coordinates changed while voxel_map was reading them")
    if window.strided:
        outputs = outputs[: report[COUNT]]
        outputs = outputs[scan_order(outputs)]
    neighbours = table.new_empty(window.taps, len(outputs))
    if len(outputs):
        _run(1, operands._replace(outputs=outputs, found=len(outputs)), window, neighbours)
    return outputs, neighbours
