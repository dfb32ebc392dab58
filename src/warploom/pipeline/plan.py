"""From a declaration to stages, barrier counts and a shared-memory layout, within sm_90's limits."""

from collections.abc import Iterable
from typing import NamedTuple

from warploom.pipeline.declare import Buffer, Pipeline

LANES = 32
GROUP_WARPS = 4
SM_SHARED_BYTES = 228 * 1024
RESERVED_BYTES = 1024  # of that, for each block
SM_REGISTERS = 64 * 1024
REGISTER_STEP = 8
MAX_WARPS = 32
MIN_STAGES = 2
BARRIER_BYTES = 8
TILE_ALIGNMENT = 1024  # the period of the widest swizzle


class BarrierPlan(NamedTuple):
    offset: int
    copies: int
    arrivals: int  # from each block that takes part
    peers: str | None


class PipelinePlan(NamedTuple):
    pipeline: Pipeline
    stages: int
    slot_bytes: int
    copied_bytes: int  # of each slot, by TMA
    slot_offsets: dict[str, int]
    offsets: dict[str, int]  # of the buffers outside the ring, which itself starts at 0
    barriers: dict[str, BarrierPlan]
    shared_bytes: int
    threads: int
    launch_registers: int


def _round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


def _lay_out(buffers: Iterable[Buffer], end: int = 0) -> tuple[dict[str, int], int]:
    """Tiles are aligned for any swizzle; smaller buffers for a vector."""
    offsets = {}
    for buffer in sorted(buffers, key=lambda buffer: buffer.nbytes < TILE_ALIGNMENT):
        offsets[buffer.name] = _round_up(end, TILE_ALIGNMENT if buffer.nbytes >= TILE_ALIGNMENT else 16)
        end = offsets[buffer.name] + buffer.nbytes
    return offsets, end


def shared_budget(blocks_per_sm: int) -> int:
    return SM_SHARED_BYTES // blocks_per_sm - RESERVED_BYTES


def _launch_registers(pipeline: Pipeline) -> int:
    warps = sum(role.warps for role in pipeline.roles)
    if warps > MAX_WARPS:
        raise ValueError(f"the roles have {warps} warps, but a block holds {MAX_WARPS}")
    threads = LANES * _round_up(warps * pipeline.blocks_per_sm, GROUP_WARPS)
    each = SM_REGISTERS // threads // REGISTER_STEP * REGISTER_STEP
    if any(role.registers for role in pipeline.roles):
        if any(
            role.warps % GROUP_WARPS or not role.registers or role.registers % REGISTER_STEP for role in pipeline.roles
        ):
            raise ValueError(
                f"to share registers, every role must be whole warpgroups with a multiple of {REGISTER_STEP}"
            )
        wanted = sum(role.warps * role.registers for role in pipeline.roles)
        if wanted > warps * each:
            raise ValueError(f"the roles want {wanted * LANES} registers, but the block has {warps * each * LANES}")
    return each


def plan_pipeline(pipeline: Pipeline) -> PipelinePlan:
    ring = pipeline.ring
    slot_offsets, end = _lay_out(ring.buffers)
    slot_bytes = _round_up(end, TILE_ALIGNMENT)
    fixed = _round_up(_lay_out(pipeline.buffers)[1], BARRIER_BYTES)
    fixed += BARRIER_BYTES * sum(signal.copies for signal in pipeline.signals)
    budget = shared_budget(pipeline.blocks_per_sm)
    stages = min(ring.max_stages, (budget - fixed) // (slot_bytes + 2 * BARRIER_BYTES))
    if stages < MIN_STAGES:
        raise ValueError(
            f"{MIN_STAGES} slots of {slot_bytes} bytes and {fixed} more do not fit in {budget} bytes of shared memory"
        )

    copied_bytes = sum(buffer.nbytes for buffer in ring.buffers if not buffer.stored_by)
    storers = {buffer.stored_by for buffer in ring.buffers if buffer.stored_by}
    wanted = [
        ("Full", stages, bool(copied_bytes) + sum(role.team_warps for role in storers), None),
        ("Empty", stages, ring.reader.team_warps, ring.peers),
        *((s.name, s.copies, s.sender.team_warps if s.sender else 1, s.peers) for s in pipeline.signals),
    ]
    offsets, end = _lay_out(pipeline.buffers, stages * slot_bytes)
    end = _round_up(end, BARRIER_BYTES)
    barriers = {}
    for name, count, arrivals, peers in wanted:
        barriers[name] = BarrierPlan(end, count, arrivals, peers)
        end += count * BARRIER_BYTES
    threads = LANES * sum(role.warps for role in pipeline.roles)
    registers = _launch_registers(pipeline)
    return PipelinePlan(
        pipeline, stages, slot_bytes, copied_bytes, slot_offsets, offsets, barriers, end, threads, registers
    )
