"""The tile shapes that get compiled, and the pipeline that each declares."""

from functools import cache
from typing import NamedTuple

from warploom.pipeline.declare import Buffer, Pipeline, Ring, Role, Signal
from warploom.pipeline.plan import GROUP_WARPS, PipelinePlan, plan_pipeline

MMA_ROWS = 64
WARP_ROWS = 16
SLAB = 64  # elements of K in a 128-byte line
LINE_BYTES = 128
MAX_STAGES = 12
NORMALISER_WARPS = 8
MOMENTS_BYTES = 8
LOADER_REGISTERS = 40


class Shape(NamedTuple):
    """What is compiled in. Everything else about a launch, M, N and K included, is an argument."""

    rows: int  # of x
    columns: int  # rows of the weight, both parts of a gated one together
    groups: int = 1  # warpgroups that share a tile's rows
    teams: int = 1  # sets of them that take tiles in turn
    slabs: int = 1  # to a step
    blocks_per_sm: int = 1
    few_rows: bool = False

    @property
    def accumulators(self) -> int:
        """A thread's."""
        return self.rows * self.columns // (128 * self.groups)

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

    @property
    def tile_columns(self) -> int:
        return self.shape.columns // self.parts

    @property
    def box_columns(self) -> int:
        """Of the boxes in which results leave: a whole line where that divides the tile, and else half of one."""
        whole = LINE_BYTES // self.out_bytes
        return whole if self.tile_columns % whole == 0 else whole // 2

    @property
    def boxes(self) -> int:
        """A warp's, for each tile."""
        return self.shape.mma_blocks * self.tile_columns // self.box_columns


def _declare(variant: Variant, staging_slots: int) -> Pipeline:
    shape = variant.shape
    math_groups = shape.groups * shape.teams
    share = math_groups > 1 and shape.accumulators > 64
    registers = {2: (232, 40), 3: (160, 32)}[math_groups] if share else (0, 0)
    math = Role("Math", GROUP_WARPS * math_groups, shape.teams, registers[0])
    loader = Role("Loader", GROUP_WARPS if share or variant.gather else 1, 1, registers[1])
    normaliser = Role("Normaliser", NORMALISER_WARPS, NORMALISER_WARPS) if variant.fused_norm else None
    slot = (
        Buffer("WEIGHT", shape.slabs * shape.columns * LINE_BYTES, loader if variant.gather else None),
        Buffer("X", shape.slabs * shape.rows * LINE_BYTES, normaliser),
    )
    box_bytes = WARP_ROWS * variant.box_columns * variant.out_bytes
    buffers = [] if shape.few_rows else [Buffer("STAGING", math.warps * staging_slots * box_bytes)]
    if normaliser:
        buffers.append(Buffer("MOMENTS", shape.rows * MOMENTS_BYTES))
    return Pipeline(
        roles=(math, loader, normaliser) if normaliser else (math, loader),
        ring=Ring("Stages", slot, math, NORMALISER_WARPS if normaliser else MAX_STAGES, peers="sharers"),
        buffers=tuple(buffers),
        signals=(
            Signal("Turns", math, count=shape.teams),
            Signal("RingsFree", math, peers="splits"),
            Signal("SharesLanded", None, count=math.warps),
        ),
        blocks_per_sm=shape.blocks_per_sm,
    )


@cache
def pipeline_of(variant: Variant) -> tuple[PipelinePlan, int]:
    """The deepest ring, and then the most staging boxes for each warp that still fit beside it."""
    plans = [(plan_pipeline(_declare(variant, slots)), slots) for slots in (1, 2, 4) if slots <= variant.boxes]
    return max(plans, key=lambda item: (min(item[0].stages, 4), min(item[1], 2), item[0].stages, item[1]))


def splits_fit(variant: Variant, splits: int) -> bool:
    """Whether the ring can hold the shares of the warps that one block totals."""
    plan, shape = pipeline_of(variant)[0], variant.shape
    shares = -(-GROUP_WARPS * shape.groups // splits) * splits
    return splits == 1 or (shape.teams == 1 and shares * 32 * shape.accumulators * 4 <= plan.stages * plan.slot_bytes)
