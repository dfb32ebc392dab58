"""Tile shapes, the pipeline that each declares, and how tiles are dealt to blocks."""

import contextlib
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from warploom.gemm.im2col import Route
from warploom.gemm.problem import DENSE, Form
from warploom.gemm.wgmma import LINE_BYTES, MMA_ROWS, SLAB, WARP_ROWS
from warploom.pipeline import Buffer, Peers, Pipeline, Plan, Role, Steps, Tiles
from warploom.pipeline.declare import Loop, Use
from warploom.pipeline.registers import GROUP_WARPS, LANES
from warploom.runtime.integers import round_up

PLACES_BYTES = 16  # that say where the values of a 2:4 weight's line belong
TERM_BYTES = 8  # a channel's factor and shift
MAX_STAGES = 16
ENOUGH_STAGES, ENOUGH_STAGING = 4, 2
MATH_REGISTERS = 232  # the most that each of two warpgroups can have beside a loader
THREE_GROUP_REGISTERS = 152
EPILOGUE_REGISTERS = 104  # beside the accumulators
SPLITS = (1, 2, 3, 4, 6)
MOST_SPLIT_ACCUMULATORS = 128 * 160  # larger tiles seldom gain from a split, whose code is a third of their compile
HELPER_WARPS = 12  # with the four that multiply, a warp for each row of a fused norm
WIDENING_HELPER_WARPS = 4  # which leaves the others registers to widen a weight in
NORM_BYTES = 48 * 1024  # for a fused norm: x and the parameters, then eight bytes of moments for each row
RESIDENT_ROWS = 16
RESIDENT_BYTES = NORM_BYTES - RESIDENT_ROWS * 8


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
    weight_first: bool = False  # many rows, but with the weight on wgmma's 64-row side as for few

    @property
    def swapped(self) -> bool:
        return self.few_rows or self.weight_first

    @property
    def accumulators(self) -> int:
        """A thread's."""
        return self.rows * self.columns // (self.groups * GROUP_WARPS * LANES)

    @property
    def mma_blocks(self) -> int:
        return (self.columns if self.swapped else self.rows) // self.groups // MMA_ROWS

    @property
    def step_depth(self) -> int:
        return self.slabs * SLAB

    @property
    def can_split(self) -> bool:
        return self.teams == 1 and self.rows * self.columns <= MOST_SPLIT_ACCUMULATORS


class Variant(NamedTuple):
    """A shape, and what the problem's layout asks of its pipeline."""

    shape: Shape
    parts: int
    out_bytes: int
    gather: bool  # TMA cannot address the weight
    fused_norm: bool
    many_operands: bool = False
    form: Form = DENSE  # with `promote` only if the main loop does
    route: Route = Route.TMA
    channels: bool = False  # see gemm/channels.cuh
    staged_residual: bool = False

    @property
    def promoted(self) -> bool:
        return bool(self.form.activations) and self.form.promote

    @property
    def in_flight(self) -> int:
        """wgmma groups that stay unfinished from step to step."""
        return 0 if self.shape.swapped or self.promoted or self.route == Route.DIRECT else 1

    @property
    def step_depth(self) -> int:
        return self.shape.step_depth * (2 if self.form.activations else 1)

    @property
    def weight_slabs(self) -> int:
        return self.shape.slabs // (2 if self.form.halved else 1)

    @property
    def resident_x(self) -> bool:
        """The fused norm of gemm/normaliser.cuh."""
        return self.fused_norm and self.shape.rows <= RESIDENT_ROWS

    @property
    def scaled_x(self) -> bool:
        """The fused norm of gemm/scaler.cuh."""
        return self.fused_norm and not self.resident_x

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
    experts: int = 1  # that are likely to have rows, as `unit_rows` is then only likely

    @property
    def cluster_blocks(self) -> int:
        return self.cluster_rows * self.cluster_columns * self.splits

    @property
    def weight_read_once(self) -> bool:
        return self.unit_rows <= self.experts


def math_role(variant: Variant) -> Role:
    shape = variant.shape
    role = Role("Math", GROUP_WARPS * shape.groups * shape.teams, teams=shape.teams)
    needs = min(
        MATH_REGISTERS if shape.groups * shape.teams < 3 else THREE_GROUP_REGISTERS,
        shape.accumulators + max(EPILOGUE_REGISTERS, shape.columns * variant.promoted),
    )
    return role if shape.few_rows else replace(role, registers=needs)


def _name(variant: Variant) -> str:
    shape = variant.shape
    traits = {
        variant.form.kind: variant.form != DENSE,
        "promoted": variant.promoted,
        f"{shape.groups} warpgroups": shape.groups > 1,
        "ping-pong": shape.teams > 1,
        "gathered": variant.gather,
        variant.route.value: variant.route != Route.TMA,
        "channels": variant.channels,
        "residual": variant.staged_residual,
        "8-bit result": variant.out_bytes == 1,
        "fused norm": variant.fused_norm,
        "fp32 result": variant.out_bytes == 4,
        "narrow boxes": variant.many_operands,
        f"{shape.stages} stages": shape.stages < MAX_STAGES,
    }
    size = f"{'few rows' if shape.few_rows else 'tiled'} {shape.rows}x{shape.columns}x{variant.step_depth}"
    return ", ".join([f"gemm {size}", *filter(traits.get, traits)])


def _declare(variant: Variant, staging_slots: int) -> Pipeline:
    shape = variant.shape
    math, loader = (
        math_role(variant),
        Role("Loader", GROUP_WARPS if variant.gather or variant.route == Route.GATHERED else 1),
    )
    weight = Buffer("Weight", variant.weight_slabs * shape.columns * LINE_BYTES)
    x = Buffer("X", NORM_BYTES if variant.resident_x else shape.slabs * shape.rows * LINE_BYTES)
    boxes = staging_slots * WARP_ROWS * variant.box_columns * variant.out_bytes
    staging = Buffer("Staging", math.warps * (boxes + variant.channels * shape.columns * TERM_BYTES))

    def store() -> list[Use]:
        return [] if shape.swapped else [math.keeps(staging)]

    # A pair of blocks shares the weight or, with the same barriers and counts, x.
    sharers = None if shape.few_rows or variant.route != Route.TMA else Peers("sharers", (1, 2))
    fills = [loader.writes(weight) if variant.gather else loader.loads(weight, shared_by=sharers)]
    phases: list[Use | Loop] = []
    gains = [Buffer("Gains", shape.slabs * LINE_BYTES)] * variant.scaled_x
    squares = [math.keeps(Buffer("Squares", shape.rows * 4))] * variant.scaled_x
    places = [Buffer("Places", variant.weight_slabs * shape.columns * PLACES_BYTES)] * (variant.form.kind == "2:4")
    ringed = [x] * (variant.route != Route.DIRECT)
    unshared = ringed * (not variant.resident_x) + gains + places
    if variant.resident_x:
        helpers = Role("Helpers", WIDENING_HELPER_WARPS if variant.form.kind == "w8a16" else HELPER_WARPS)
        phases += math.writes(x), helpers.writes(x)
    if variant.route == Route.GATHERED:
        fills.append(loader.writes(x))
    elif unshared:
        fills.insert(0, loader.loads(*unshared))
    reads = math.reads(*ringed, weight, *gains, *places, in_flight=variant.in_flight)
    phases.append(Tiles(Steps(*fills, reads), *store(), *squares))
    if shape.can_split:
        most_warps = max(round_up(math.warps, splits) for splits in SPLITS)  # whose values one block receives
        values = shape.accumulators // shape.mma_blocks * (shape.mma_blocks + variant.scaled_x)
        shares = Buffer("Shares", most_warps * LANES * values * 4)
        phases += math.sends(shares, among=Peers("splits", SPLITS)), math.reads(shares), *store()
    return Pipeline(_name(variant), *phases, max_stages=shape.stages, blocks_per_sm=shape.blocks_per_sm)


@cache
def pipeline_of(variant: Variant) -> tuple[Plan, int]:
    """The plan, and the boxes that each warp stages results in. Both get enough before either gets more."""
    if variant.staged_residual:
        return _declare(variant, variant.boxes).plan(), variant.boxes
    options = [(_declare(variant, 1).plan(), 1)]
    for slots in 2, 4:
        with contextlib.suppress(ValueError):  # no room
            options += [(_declare(variant, slots).plan(), slots)] if slots <= variant.boxes else []

    def merit(option: tuple[Plan, int]) -> tuple[int, ...]:
        stages, slots = option[0].stages, option[1]
        return min(stages, ENOUGH_STAGES), min(slots, ENOUGH_STAGING), stages, slots

    return max(options, key=merit)
