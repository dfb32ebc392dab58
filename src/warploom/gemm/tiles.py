"""A kernel's tile and policies, the pipeline that they declare, and how tiles are dealt to blocks."""

import contextlib
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from warploom.gemm.policies.operand_a import OperandA
from warploom.gemm.policies.operand_b import OperandB
from warploom.gemm.shapes import MAX_STAGES, MMA_SYNC_ROWS, Shape
from warploom.gemm.wgmma import LINE_BYTES, SLAB, WARP_ROWS
from warploom.pipeline import Buffer, Peers, Pipeline, Plan, Role, Steps, Tiles
from warploom.pipeline.declare import Use
from warploom.pipeline.registers import GROUP_WARPS, LANES
from warploom.runtime.integers import round_up

ACCUMULATOR_BYTES, TERM_BYTES = 4, 8  # a term is a channel's factor and shift
ENOUGH_STAGES, ENOUGH_STAGING = 4, 2
TWO_GROUP_REGISTERS, THREE_GROUP_REGISTERS = 232, 152  # the most that each consumer can have beside a producer
EPILOGUE_REGISTERS = 104  # beside the accumulators
SPLITS = (1, 2, 3, 4, 6)


class Variant(NamedTuple):
    """All that decides a kernel's pipeline."""

    shape: Shape
    a: OperandA
    b: OperandB
    parts: int
    out_bytes: int
    many_operands: bool = False
    channels: bool = False  # see gemm/conv_epilogue.cuh
    staged_residual: bool = False

    @property
    def in_flight(self) -> int:
        """wgmma groups that stay unfinished from one iteration of the mainloop to the next."""
        if self.b.dequantises:
            return int(self.shape.rows > MMA_SYNC_ROWS)
        return 0 if self.shape.swap_ab or self.b.promote or self.a.in_registers else 1

    @property
    def gathers(self) -> bool:
        return self.a.gathered or not self.b.by_tma

    @property
    def multicasts(self) -> bool:
        return self.a.by_tma and self.b.by_tma and not self.shape.small_m

    @property
    def tile_depth(self) -> int:
        return self.shape.k_blocks * (LINE_BYTES // self.b.activations.itemsize if self.b.activations else SLAB)

    @property
    def b_bytes(self) -> int:
        """In a stage."""
        return self.b.buffers(self.shape)[0].nbytes

    @property
    def tile_columns(self) -> int:
        return self.shape.columns // self.parts

    @property
    def box_columns(self) -> int:
        """Of the boxes in which results leave: a whole line, or a part of one to divide the tile or spare registers."""
        whole = LINE_BYTES // self.out_bytes
        if self.out_bytes == 2 and self.tile_columns % (whole // 2):
            return whole // 4
        return whole if self.tile_columns % whole == 0 and not self.many_operands and whole <= SLAB else whole // 2

    @property
    def boxes(self) -> int:
        """A warp's, for each tile."""
        return self.shape.mma_blocks * self.tile_columns // self.box_columns

    @property
    def consumer(self) -> Role:
        shape = self.shape
        role = Role("Consumer", GROUP_WARPS * shape.groups * shape.teams, teams=shape.teams)
        most = TWO_GROUP_REGISTERS if shape.groups * shape.teams < 3 else THREE_GROUP_REGISTERS
        needs = shape.accumulators + max(EPILOGUE_REGISTERS, shape.columns * self.b.promote)
        return role if shape.small_m else replace(role, registers=min(most, needs))

    def __str__(self) -> str:
        shape = self.shape
        traits = {
            self.a.name: self.a.name != OperandA.name,
            self.b.name: self.b.name != OperandB.name,
            "promoted": self.b.promote,
            f"{shape.groups} warpgroups": shape.groups > 1,
            "ping-pong": shape.teams > 1,
            "channels": self.channels,
            "residual": self.staged_residual,
            f"{8 * self.out_bytes}-bit result": self.out_bytes != 2,
            "narrow boxes": self.many_operands,
            f"{shape.stages} stages": shape.stages < MAX_STAGES,
        }
        size = f"{'small-M' if shape.small_m else 'tiled'} {shape.rows}x{shape.columns}x{self.tile_depth}"
        return ", ".join([f"gemm {size}", *filter(traits.get, traits)])


class Tiling(NamedTuple):
    """How one problem is laid over the GPU. See Block in gemm/common.cuh."""

    variant: Variant
    cluster_rows: int = 1
    cluster_columns: int = 1
    splits: int = 1
    unit_rows: int = 1
    unit_columns: int = 1
    k_tiles: int = 1
    clusters: int = 1
    band: int = 1  # rows of units that the rasterisation takes together
    prefetch_k_tiles: int = 0
    experts: int = 1  # that are likely to have rows, as `unit_rows` is then only likely

    @property
    def cluster_blocks(self) -> int:
        return self.cluster_rows * self.cluster_columns * self.splits

    @property
    def weight_read_once(self) -> bool:
        return self.unit_rows <= self.experts


def _declare(variant: Variant, epilogue_stages: int) -> Pipeline:
    shape, a, b, consumer = variant.shape, variant.a, variant.b, variant.consumer
    producer = Role("Producer", GROUP_WARPS if variant.gathers else 1)
    a_buffers, row_sums, (b_tile, *b_buffers) = a.buffers(shape), a.row_sums(shape), b.buffers(shape)
    boxes = epilogue_stages * WARP_ROWS * variant.box_columns * variant.out_bytes
    staging = [Buffer("Staging", consumer.warps * (boxes + variant.channels * shape.columns * TERM_BYTES))]
    staging = [] if shape.swap_ab else staging

    # A pair of blocks shares B or, with the same barriers and counts, A.
    sharers = Peers("sharers", (1, 2)) if variant.multicasts else None
    fills = [producer.loads(b_tile, shared_by=sharers) if b.by_tma else producer.writes(b_tile)]
    if unshared := a_buffers * a.by_tma + b_buffers:
        fills.insert(0, producer.loads(*unshared))
    if a.gathered:
        fills.append(producer.writes(*a_buffers))
    mainloop = Steps(*fills, consumer.reads(*a_buffers, b_tile, *b_buffers, in_flight=variant.in_flight))
    tiles = Tiles(mainloop, *map(consumer.keeps, staging + row_sums))
    phases: list[Use | Tiles] = [*a.prologue(consumer, a_buffers, b), tiles]
    if shape.can_split:
        most_warps = max(round_up(consumer.warps, splits) for splits in SPLITS)  # whose values one block receives
        values = shape.accumulators // shape.mma_blocks * (shape.mma_blocks + len(row_sums))
        partials = Buffer("Partials", most_warps * LANES * values * ACCUMULATOR_BYTES)
        phases += consumer.sends(partials, among=Peers("splits", SPLITS)), consumer.reads(partials)
        phases += map(consumer.keeps, staging)
    return Pipeline(str(variant), *phases, max_stages=shape.stages, blocks_per_sm=shape.blocks_per_sm)


@cache
def pipeline_of(variant: Variant) -> tuple[Plan, int]:
    """The plan, and each warp's epilogue stages, of a box each. Both get enough before either gets more."""
    if variant.staged_residual:
        return _declare(variant, variant.boxes).plan(), variant.boxes
    options = [(_declare(variant, 1).plan(), 1)]
    for boxes in 2, 4:
        with contextlib.suppress(ValueError):  # no room
            options += [(_declare(variant, boxes).plan(), boxes)] if boxes <= variant.boxes else []

    def merit(option: tuple[Plan, int]) -> tuple[int, ...]:
        stages, boxes = option[0].stages, option[1]
        return min(stages, ENOUGH_STAGES), min(boxes, ENOUGH_STAGING), stages, boxes

    return max(options, key=merit)
