"""The tile shapes of attention, and the pipeline that each runs on."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from warploom.gemm.wgmma import LINE_BYTES, MMA_ROWS, SLAB, WARP_ROWS
from warploom.ops.attention.problem import LARGEST_HEAD
from warploom.pipeline import Buffer, Pipeline, Plan, Role, Steps, Tiles
from warploom.pipeline.registers import GROUP_WARPS
from warploom.runtime.integers import ceil_div

FEW_ROWS, TILE_ROWS, TALL_ROWS = 8, 2 * MMA_ROWS, 3 * MMA_ROWS
JOB_HEADER_BYTES, RANGE_BYTES = 48, 8  # of a Job in job.cuh
JOBS_AHEAD = 4
# By the number of slabs in a head: the most keys for which the registers and two stages are enough.
_TILE_KEYS = {1: 128, 2: 128, 3: 96, 4: 64}
# By the number of warpgroups that multiply: the registers of their threads, and of the others.
_REGISTERS = {1: (184, 72), 2: (224, 56), 3: (160, 32)}


class Shape(NamedTuple):
    rows: int
    slabs: int  # of 64 columns, that hold a head
    gathers: bool = True  # or else loads by TMA
    prepares: bool = False  # applies a single token's norms and RoPE, and appends it

    @property
    def splits(self) -> bool:
        """The blocks share out the steps, and not whole tiles."""
        return self.rows <= MMA_ROWS

    @property
    def keys(self) -> int:
        """A step's."""
        return 64 if self.splits and self.slabs > 1 else _TILE_KEYS[self.slabs]

    @property
    def queries_in_registers(self) -> bool:
        return self.slabs <= 2 and self.rows < TALL_ROWS


def count_slabs(dim: int) -> int:
    return ceil_div(dim, SLAB)


def split_shape(dim: int, rows: int, *, prepares: bool = False) -> Shape:
    return Shape(FEW_ROWS if rows <= FEW_ROWS else MMA_ROWS, count_slabs(dim), prepares=prepares)


def tile_shapes(dim: int, *, gathers: bool) -> list[Shape]:
    """A narrow head's softmax takes as long as its products, and a third warpgroup hides more of it."""
    slabs = count_slabs(dim)
    return [Shape(rows, slabs, gathers) for rows in (TILE_ROWS, TALL_ROWS)[: 1 + (slabs == 1 and not gathers)]]


def every_shape() -> Iterator[Shape]:
    for dim, choice in product(range(SLAB, LARGEST_HEAD + 1, SLAB), (False, True)):
        yield from tile_shapes(dim, gathers=choice)
        yield from (split_shape(dim, rows, prepares=choice) for rows in (FEW_ROWS, MMA_ROWS))


@cache
def pipeline_of(shape: Shape) -> Plan:
    groups, line = ceil_div(shape.rows, MMA_ROWS), shape.slabs * LINE_BYTES
    math_registers, light_registers = _REGISTERS[groups]
    math = Role("Math", groups * GROUP_WARPS, registers=math_registers, relay=groups > 1 and shape.slabs == 1)
    loader = Role("Loader", 2 if shape.gathers else 1, registers=light_registers)
    planner = Role("Planner", 2 if shape.prepares else 1, registers=light_registers, beside=loader)
    jobs = Buffer("Jobs", JOB_HEADER_BYTES + shape.rows * RANGE_BYTES, stages=JOBS_AHEAD)
    queries = Buffer("Queries", shape.rows * line, stages=2 if shape.rows * shape.slabs <= TALL_ROWS else 1)
    keys, values = Buffer("Keys", shape.keys * line), Buffer("Values", shape.keys * line)
    staging = Buffer("Staging", max(shape.rows, WARP_ROWS) * LINE_BYTES)
    fill = loader.writes if shape.gathers else loader.loads
    newest = Buffer("Newest", 2 * line, stages=queries.stages)  # a single token's key and value
    tokens = [queries, newest] if shape.prepares else [queries]
    kept = shape.prepares or not shape.queries_in_registers
    traits = ", gathered" * shape.gathers + ", with the append" * shape.prepares
    return Pipeline(
        f"attention {shape.rows}x{shape.keys}x{shape.slabs * SLAB}{traits}",
        Tiles(
            planner.writes(jobs),
            loader.reads(jobs),
            math.reads(jobs),
            (planner.writes if shape.prepares else fill)(*tokens),
            *[math.reads(queries)] * (not kept),
            Steps(fill(keys), fill(values), math.reads(*tokens * kept, keys), math.reads(values, late=True)),
            math.reads(jobs, late=True),
            math.keeps(staging),
        ),
        # Half an SM lets the kernels before and after a decoding step overlap it. A wide head needs more registers.
        blocks_per_sm=2 if shape.rows == FEW_ROWS and shape.slabs <= 2 else 1,
    ).plan()
