"""The launches that build a map. Sizes come with each call, since no two point clouds have the same."""

from typing import Any, NamedTuple

import torch

from warploom.ops.voxels.window import GRID, Window
from warploom.runtime.arguments import Address, Integer, Record
from warploom.runtime.plan import Constants, Launch, Plan, assemble
from warploom.runtime.target import Target

THREADS, BLOCKS_AN_SM = 256, 8
STATUS = FAULT, COUNT = 0, 1  # the words that the host waits for


class Operands(NamedTuple):
    """What each call supplies, in the order of its slots: tensors, all int32 but the first, and numbers."""

    coordinates: torch.Tensor
    row_stride: int
    column_stride: int
    inputs: int
    sites: torch.Tensor  # [inputs, 4]
    status: torch.Tensor  # zeros, as are the two tables
    table: torch.Tensor
    table_slots: int
    claims: torch.Tensor  # the table of a strided convolution's outputs
    claim_slots: int
    outputs: torch.Tensor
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
