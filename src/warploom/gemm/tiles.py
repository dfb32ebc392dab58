"""Tile shapes, the pipeline that each declares, and how tiles are dealt to blocks."""

from functools import cache
from typing import NamedTuple

from warploom.pipeline.declare import Buffer, Pipeline, Ring, Role, Signal
from warploom.pipeline.plan import GROUP_WARPS, LANES, PipelinePlan, plan_pipeline

MMA_ROWS = 64
WARP_ROWS = 16
SLAB = 64  # elements of K in a line
LINE_BYTES = 128
MAX_STAGES = 16
ENOUGH_STAGES, ENOUGH_STAGING = 4, 2
MATH_REGISTERS, LOADER_REGISTERS = 232, 40  # where the 168 that every thread starts with are too few
SMALL_ACCUMULATORS = 64
HELPER_WARPS = 12  # with the four that multiply, a warp for each row of a fused norm
RESIDENT_BYTES = 48 * 1024  # for a fused norm's x and parameters
MOMENTS_BYTES = 8


class Shape(NamedTuple):
    """What is compiled in. Everything else about a launch, M, N and K included, is an argument."""

    rows: int  # of x
    columns: int  # rows of the weight, both parts of a gated one together
    groups: int = 1  # warpgroups that share a tile's rows
    teams: int = 1  # sets of them that take tiles in turn
    slabs: int = 1  # to a step
    blocks_per_sm: int = 1
    few_rows: bool = False
    stages: int = MAX_STAGES  # at most

    @property
    def accumulators(self) -> int:
        """A thread's."""
        return self.rows * self.columns // (self.groups * GROUP_WARPS * LANES)

    @property
    def mma_blocks(self) -> int:
        return (self.columns if self.few_rows else self.rows // self.groups) // MMA_ROWS

    @property
    def step_depth(self) -> int:
        return self.slabs * SLAB


class Variant(NamedTuple):
    """A shape, and what the problem's layout asks of its pipeline."""

    shape: Shape
    parts: int
    out_bytes: int
    gather: bool  # TMA cannot address the weight
    fused_norm: bool
    many_operands: bool = False

    @property
    def tile_columns(self) -> int:
        return self.shape.columns // self.parts

    @property
    def box_columns(self) -> int:
        """Of the boxes in which results leave: a whole line, or half of one to divide the tile or spare registers."""
        whole = LINE_BYTES // self.out_bytes
        return whole if self.tile_columns % whole == 0 and not self.many_operands else whole // 2

    @property
    def boxes(self) -> int:
        """A warp's, for each tile."""
        return self.shape.mma_blocks * self.tile_columns // self.box_columns


class Tiling(NamedTuple):
    """How one problem is laid over the card. See gemm/schedule.cuh."""

    variant: Variant
    cluster_rows: int = 1
    cluster_columns: int = 1
    splits: int = 1
    unit_rows: int = 1
    unit_columns: int = 1
    steps: int = 1
    clusters: int = 1
    band: int = 1
    prefetch_steps: int = 0

    @property
    def cluster_blocks(self) -> int:
        return self.cluster_rows * self.cluster_columns * self.splits

    @property
    def weight_read_once(self) -> bool:
        return self.unit_rows == 1


def _declare(variant: Variant, staging_slots: int) -> Pipeline:
    shape = variant.shape
    groups = shape.groups * shape.teams
    uneven = groups > 1 and shape.accumulators > SMALL_ACCUMULATORS
    math = Role("Math", GROUP_WARPS * groups, shape.teams, MATH_REGISTERS if uneven else 0)
    loader = Role("Loader", GROUP_WARPS if uneven or variant.gather else 1, 1, LOADER_REGISTERS if uneven else 0)
    slot = (
        Buffer("WEIGHT", shape.slabs * shape.columns * LINE_BYTES, loader if variant.gather else None),
        Buffer("X", 0 if variant.fused_norm else shape.slabs * shape.rows * LINE_BYTES),
    )
    buffers: tuple[Buffer, ...] = ()
    if variant.fused_norm:
        buffers = Buffer("RESIDENT", RESIDENT_BYTES), Buffer("MOMENTS", shape.rows * MOMENTS_BYTES)
    elif not shape.few_rows:
        buffers = (Buffer("STAGING", math.warps * staging_slots * WARP_ROWS * variant.box_columns * variant.out_bytes),)
    return Pipeline(
        roles=(math, Role("Helpers", HELPER_WARPS), loader) if variant.fused_norm else (math, loader),
        ring=Ring("Stages", slot, math, shape.stages, peers="sharers"),
        buffers=buffers,
        signals=(
            Signal("Turns", math, copies=shape.teams),
            Signal("RingsFree", math, peers="splits"),
            Signal("SharesLanded", None, copies=math.warps),
        ),
        blocks_per_sm=shape.blocks_per_sm,
    )


@cache
def pipeline_of(variant: Variant) -> tuple[PipelinePlan, int]:
    """The plan, and the boxes that each warp stages results in. Both get enough before either gets more."""

    def merit(option: tuple[PipelinePlan, int]) -> tuple[int, ...]:
        stages, slots = option[0].stages, option[1]
        return min(stages, ENOUGH_STAGES), min(slots, ENOUGH_STAGING), stages, slots

    return max(((plan_pipeline(_declare(variant, n)), n) for n in (1, 2, 4) if n <= variant.boxes), key=merit)


def splits_fit(variant: Variant, splits: int) -> bool:
    """Whether the ring can hold all the shares of the warps that one block totals."""
    plan, shape = pipeline_of(variant)[0], variant.shape
    shares = -(-GROUP_WARPS * shape.groups // splits) * splits
    return shape.teams == 1 and shares * LANES * shape.accumulators * 4 <= plan.stages * plan.slot_bytes
