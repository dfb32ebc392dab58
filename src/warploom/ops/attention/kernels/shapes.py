"""The tile shapes of attention, and the pipeline that each runs on."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from warploom.gemm.wgmma import LINE_BYTES, MMA_ROWS, SLAB, WARP_ROWS
from warploom.pipeline import Buffer, Pipeline, Plan, Role, Steps, Tiles
from warploom.pipeline.registers import GROUP_WARPS
from warploom.runtime.integers import ceil_div, round_up

SMALLEST_HEAD, LARGEST_HEAD, LARGEST_VALUE, HEAD_STEP = 32, 576, 512, 8
DECODE_ROWS, TILE_ROWS, TALL_ROWS = 8, 2 * MMA_ROWS, 3 * MMA_ROWS
WORK_TILE_BYTES, RANGE_BYTES = 48, 8  # of a WorkTile in work_tile.cuh: its header, and the mask of each row
WORK_STAGES = 4
WIDE_PIECES = 4  # of a wide head's values: two warpgroups each take a piece of either half
ROW_UPDATE_BYTES = 12  # of a RowUpdate in wide_mainloop.cuh
# By the number of slabs in a head: the largest BLOCK_N for which the registers and two stages are enough.
_BLOCK_N = {1: 128, 2: 128, 3: 96, 4: 64}
# By the number of consumer warpgroups: the registers of their threads, and of the others.
_REGISTERS = {1: (184, 72), 2: (224, 56), 3: (160, 32)}


class Head(NamedTuple):
    """In slabs of 64 columns."""

    key_slabs: int
    value_slabs: int
    latent: bool = False  # the queries have a second part, which meets the values

    @classmethod
    def of(cls, dim: int, value_dim: int, latent: bool = False) -> "Head":
        head = cls(ceil_div(dim, SLAB), ceil_div(value_dim, SLAB), latent)
        return head._replace(value_slabs=round_up(head.value_slabs, WIDE_PIECES)) if head.wide else head

    @property
    def slabs(self) -> int:
        return max(self.key_slabs, self.value_slabs)

    @property
    def query_slabs(self) -> int:
        return self.key_slabs + self.value_slabs if self.latent else self.key_slabs

    @property
    def wide(self) -> bool:
        """It takes wide_mainloop.cuh, in which two warpgroups divide the values."""
        return self.latent or self.slabs > max(_BLOCK_N)


class TileShape(NamedTuple):
    block_m: int
    head: Head
    split_kv: bool  # the blocks divide the steps by stream-K, and do not take whole tiles
    cp_async: bool = True  # or else TMA
    fused_append: bool = False  # a decode token's QK norm, RoPE and KV append

    @property
    def block_n(self) -> int:
        """The keys of a step."""
        return 64 if self.head.wide or (self.split_kv and self.head.slabs > 1) else _BLOCK_N[self.head.slabs]

    @property
    def queries_in_registers(self) -> bool:
        few = self.head.slabs <= 2 or (self.head[:2] == (3, 2) and not self.cp_async)
        return few and self.block_m < TALL_ROWS and not self.head.wide


def split_shape(head: Head, rows: int, *, fused_append: bool = False) -> TileShape:
    block_m = DECODE_ROWS if rows <= DECODE_ROWS and not head.wide else MMA_ROWS
    return TileShape(block_m, head, split_kv=True, fused_append=fused_append and not head.wide)


def tile_shapes(head: Head, *, cp_async: bool) -> list[TileShape]:
    """A small head's softmax takes as long as its GEMMs, and a third warpgroup hides more of it."""
    if head.wide:
        return [TileShape(MMA_ROWS, head, split_kv=False)]
    heights = (TILE_ROWS, TALL_ROWS)[: 1 + (head.slabs == 1 and not cp_async)]
    return [TileShape(rows, head, False, cp_async) for rows in heights]


def every_shape() -> Iterator[TileShape]:
    """But for other mixtures of head sizes, whose pipelines differ from these only in their buffers' sizes."""
    for head, variant in product([*(Head(slabs, slabs) for slabs in _BLOCK_N), Head.of(192, 128)], (False, True)):
        yield from tile_shapes(head, cp_async=variant)
        yield from (split_shape(head, rows, fused_append=variant) for rows in (DECODE_ROWS, MMA_ROWS))
    for head in Head.of(LARGEST_HEAD, LARGEST_VALUE), Head.of(SLAB, LARGEST_VALUE, latent=True):
        yield split_shape(head, MMA_ROWS)  # which is the pipeline of its whole tiles too


@cache
def pipeline_of(shape: TileShape) -> Plan:
    head = shape.head
    sizes = "/".join(str(slabs * SLAB) for slabs in dict.fromkeys(head[:2]))
    traits = ", latent" * head.latent + ", cp.async" * shape.cp_async + ", fused append" * shape.fused_append
    work = Buffer("WorkTiles", WORK_TILE_BYTES + shape.block_m * RANGE_BYTES, stages=2 if head.wide else WORK_STAGES)
    query_lines = shape.block_m * head.query_slabs
    queries = Buffer("Queries", query_lines * LINE_BYTES, stages=1 + (query_lines <= TALL_ROWS and not head.wide))
    keys = Buffer("Keys", shape.block_n * head.key_slabs * LINE_BYTES)
    values = Buffer("Values", shape.block_n * head.value_slabs * LINE_BYTES)
    name = f"attention {shape.block_m}x{shape.block_n}x{sizes}{traits}"
    return (_wide_pipeline if head.wide else _pipeline)(name, shape, work, queries, keys, values).plan()


def _pipeline(name: str, shape: TileShape, work: Buffer, queries: Buffer, keys: Buffer, values: Buffer) -> Pipeline:
    groups, slabs = ceil_div(shape.block_m, MMA_ROWS), shape.head.slabs
    mma_registers, other_registers = _REGISTERS[groups]
    consumer = Role("Consumer", groups * GROUP_WARPS, registers=mma_registers, relay=groups > 1 and slabs == 1)
    producer = Role("Producer", 2 if shape.cp_async else 1, registers=other_registers)
    scheduler = Role("Scheduler", 2 if shape.fused_append else 1, registers=other_registers, beside=producer)
    staging = Buffer("Staging", max(shape.block_m, WARP_ROWS) * LINE_BYTES)
    fill = producer.writes if shape.cp_async else producer.loads
    new_kv = Buffer("NewKv", 2 * slabs * LINE_BYTES, stages=queries.stages)  # a decode token's key and value
    tokens = [queries, new_kv] if shape.fused_append else [queries]
    kept = shape.fused_append or not shape.queries_in_registers
    return Pipeline(
        name,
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
        blocks_per_sm=2 if shape.block_m == DECODE_ROWS and slabs <= 2 else 1,
    )


def _wide_pipeline(
    name: str, shape: TileShape, work: Buffer, queries: Buffer, keys: Buffer, values: Buffer
) -> Pipeline:
    """The queries take a third of shared memory. The rest holds two steps' latents, or one step's keys and values.

    With so few stages, the values come and go in halves. A buffer that is first read alone has barriers of its own.
    """
    halves = [Buffer(half, values.nbytes // 2) for half in ("Values", "MoreValues")]
    scored = [keys, *halves] if shape.head.latent else [keys]
    consumer, scorer = Role("Consumer", 2 * GROUP_WARPS, registers=176), Role("Scorer", GROUP_WARPS, registers=88)
    producer = Role("Producer", 2, registers=72)
    scheduler = Role("Scheduler", registers=producer.registers, beside=producer)
    probs = (
        Buffer("Probs", shape.block_m * LINE_BYTES, stages=1),
        Buffer("RowUpdates", shape.block_m * ROW_UPDATE_BYTES),
    )
    return Pipeline(
        name,
        Tiles(
            scheduler.writes(work),
            producer.reads(work),
            consumer.reads(work),
            scorer.reads(work),
            producer.writes(queries),
            Steps(
                producer.writes(keys),
                *map(producer.writes, halves),
                *map(scorer.reads, scored),
                scorer.reads(queries, *scored),
                scorer.writes(*probs),
                *map(consumer.reads, halves),
                consumer.reads(*halves, *probs),
            ),
            consumer.reads(work),
        ),
        max_stages=2 if shape.head.latent else 1,
    )
