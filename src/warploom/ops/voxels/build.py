"""Builds a map on the GPU. Sizes come with each call, since no two point clouds have the same."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.ops.voxels.reference import check_sites, scan_order
from warploom.ops.voxels.window import GRID, Window
from warploom.runtime.arguments import Address, Integer, Record
from warploom.runtime.launch import Runner, RunnerCache
from warploom.runtime.plan import Constants, Launch, Plan, assemble
from warploom.runtime.target import Target, describe

THREADS, BLOCKS_AN_SM = 256, 8
STATUS = FAULT, COUNT = 0, 1  # the words that the host waits for
SLOTS_A_SITE = 4  # most lookups miss, and a miss reads on to the first empty slot
SLOTS_A_CLAIM = 2  # and most claims repeat another, or are void
MOST_SITES = 2**31 // SLOTS_A_SITE
_cache = RunnerCache()


class Operands(NamedTuple):
    """What each call supplies, in the order of its slots: tensors, all int32 but the first, and numbers."""

    coordinates: Tensor
    row_stride: int
    column_stride: int
    inputs: int
    sites: Tensor  # [inputs, 4]
    status: Tensor  # zeros, as are the two tables
    table: Tensor
    table_slots: int
    claims: Tensor  # the table of a strided convolution's outputs
    claim_slots: int
    outputs: Tensor
    found: int = 0  # how many outputs there are, once that is known


def plan_map(dtype: torch.dtype, window: Window, target: Target) -> tuple[Plan, Plan]:
    """What comes before the host's wait, and what comes after it and writes the neighbours."""
    fields: dict[str, Any] = {
        name: Integer(slot) if kind is int else Address(torch.int32, slot)
        for slot, (name, kind) in enumerate(Operands.__annotations__.items())
    }
    fields["neighbours"] = Address(torch.int32, len(fields))
    for name in "size", "stride", "padding", "reach", "input_ends", "output_ends":
        fields[name] = list(getattr(window, name))
    constants: Constants = {"THREADS": THREADS, "GRID": GRID, "FAULT": FAULT, "COUNT": COUNT}

    def launch(name: str, header: str, **changed: Any) -> Launch:
        kernel, packed = assemble(name, f"ops/voxels/{header}.cuh", constants, Record("Arguments", **fields | changed))
        return Launch(kernel, packed, target.sms * BLOCKS_AN_SM, THREADS, persistent=True)

    first = [
        launch("read_sites", "read", coordinates=fields["coordinates"]._replace(dtype=dtype)),
        launch("enter_sites", "enter"),
        *([launch("list_outputs", "outputs")] if window.strided else []),
    ]
    return Plan(tuple(first)), Plan((launch("find_neighbours", "find"),))


def _run(stage: int, operands: Operands, window: Window, out: Tensor) -> None:
    dtype, target = operands.coordinates.dtype, describe(out.get_device())
    key = stage, dtype, window, target, out.device
    if not (runner := _cache.runners.get(key)):
        runner = _cache.add(key, Runner(plan_map(dtype, window, target)[stage], out.device, (), out.dtype))
    runner.run([item.data_ptr() if isinstance(item, Tensor) else item for item in operands], (), out)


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
