"""The tile shapes of attention, and the pipeline that each runs on."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from warploom.gemm.wgmma import LINE_BYTES, MMA_ROWS, SLAB, WARP_ROWS
from warploom.pipeline import Buffer, Pipeline, Plan, Role, Steps, Tiles
from warploom.pipeline.registers import GROUP_WARPS
from warploom.runtime.integers import ceil_div

SMALLEST_HEAD, LARGEST_HEAD, HEAD_STEP = 32, 256, 8
DECODE_ROWS, TILE_ROWS, TALL_ROWS = 8, 2 * MMA_ROWS, 3 * MMA_ROWS
WORK_TILE_BYTES, RANGE_BYTES = 48, 8  # of a WorkTile in work_tile.cuh: its header, and the mask of each row
WORK_STAGES = 4
# By the number of slabs in a head: the largest BLOCK_N for which the registers and two stages are enough.
_BLOCK_N = {1: 128, 2: 128, 3: 96, 4: 64}
# By the number of consumer warpgroups: the registers of their threads, and of the others.
_REGISTERS = {1: (184, 72), 2: (224, 56), 3: (160, 32)}


class TileShape(NamedTuple):
    block_m: int
    slabs: int  # of 64 columns, that hold a head
    cp_async: bool = True  # or else TMA
    fused_append: bool = False  # a decode token's QK norm, RoPE and KV append

    @property
    def split_kv(self) -> bool:
        """The blocks divide the steps by stream-K, and do not take whole tiles."""
        return self.block_m <= MMA_ROWS

    @property
    def block_n(self) -> int:
        """The keys of a step."""
        return 64 if self.split_kv and self.slabs > 1 else _BLOCK_N[self.slabs]

    @property
    def queries_in_registers(self) -> bool:
        return self.slabs <= 2 and self.block_m < TALL_ROWS


def count_slabs(dim: int) -> int:
    return ceil_div(dim, SLAB)


def split_shape(dim: int, rows: int, *, fused_append: bool = False) -> TileShape:
    return TileShape(DECODE_ROWS if rows <= DECODE_ROWS else MMA_ROWS, count_slabs(dim), fused_append=fused_append)


def tile_shapes(dim: int, *, cp_async: bool) -> list[TileShape]:
    """A small head's softmax takes as long as its GEMMs, and a third warpgroup hides more of it."""
    slabs = count_slabs(dim)
    return [TileShape(rows, slabs, cp_async) for rows in (TILE_ROWS, TALL_ROWS)[: 1 + (slabs == 1 and not cp_async)]]


def every_shape() -> Iterator[TileShape]:
    for dim, variant in product(range(SLAB, LARGEST_HEAD + 1, SLAB), (False, True)):
        yield from tile_shapes(dim, cp_async=variant)
        yield from (split_shape(dim, rows, fused_append=variant) for rows in (DECODE_ROWS, MMA_ROWS))


@cache
def pipeline_of(shape: TileShape) -> Plan:
    groups, line = ceil_div(shape.block_m, MMA_ROWS), shape.slabs * LINE_BYTES
    mma_registers, other_registers = _REGISTERS[groups]
    consumer = Role("Consumer", groups * GROUP_WARPS, registers=mma_registers, relay=groups > 1 and shape.slabs == 1)
    producer = Role("Producer", 2 if shape.cp_async else 1, registers=other_registers)
    scheduler = Role("Scheduler", 2 if shape.fused_append else 1, registers=other_registers, beside=producer)
    work = Buffer("WorkTiles", WORK_TILE_BYTES + shape.block_m * RANGE_BYTES, stages=WORK_STAGES)
    queries = Buffer("Queries", shape.block_m * line, stages=2 if shape.block_m * shape.slabs <= TALL_ROWS else 1)
    keys, values = Buffer("Keys", shape.block_n * line), Buffer("Values", shape.block_n * line)
    staging = Buffer("Staging", max(shape.block_m, WARP_ROWS) * LINE_BYTES)
    fill = producer.writes if shape.cp_async else producer.loads
    new_kv = Buffer("NewKv", 2 * line, stages=queries.stages)  # a decode token's key and value
    tokens = [queries, new_kv] if shape.fused_append else [queries]
    kept = shape.fused_append or not shape.queries_in_registers
    traits = ", cp.async" * shape.cp_async + ", fused append" * shape.fused_append
    return Pipeline(
        f"attention {shape.block_m}x{shape.block_n}x{shape.slabs * SLAB}{traits}",
        Tiles(
            scheduler.writes(work),
            producer.reads(work),
            consumer.reads(work),
            (scheduler.writes if shape.fused_append else fill)(*tokens),
            *[consumer.reads(queries)] * (not kept),
            Steps(fill(keys), fill(values), consumer.reads(*tokens * kept, keys), consumer.reads(values, late=True)),
            consumer.reads(work, late=True),
            consumer.keeps(staging),
        ),
        # Half an SM lets PDL overlap a decode with the kernels before and after it. A large head needs more registers.
        blocks_per_sm=2 if shape.block_m == DECODE_ROWS and shape.slabs <= 2 else 1,
    ).plan()
