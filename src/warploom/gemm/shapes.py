"""Tile and cluster shapes, and those that each kind of GEMM may use."""

from typing import NamedTuple

from warploom.gemm.wgmma import MMA_ROWS
from warploom.pipeline.registers import GROUP_WARPS, LANES

MAX_STAGES = 16
MOST_SPLIT_ACCUMULATORS = 128 * 160  # larger tiles seldom gain from split-K, whose code is a third of their compile
CLUSTERS = {  # by schedule, in tiles high and wide
    "Persistent": ((1, 1), (2, 1), (1, 2)),
    "Grouped": ((1, 1), (1, 2)),  # tiles one above the other may be different experts'
    "Batched": ((1, 1),),
    "BlockSparse": ((1, 1), (2, 1)),  # tiles side by side may skip different blocks
}


class Shape(NamedTuple):
    """What is compiled in. Everything else about a launch, M, N and K included, is an argument."""

    rows: int  # of A
    columns: int  # rows of B, both parts of a gated one together
    groups: int = 1  # warpgroups that share a tile
    teams: int = 1  # sets of them, which are ping-pong consumers
    k_blocks: int = 1  # in a stage
    blocks_per_sm: int = 1
    small_m: bool = False
    stages: int = MAX_STAGES  # at most
    b_first: bool = False  # large M, but with B on wgmma's 64-row side as for small M

    @property
    def swap_ab(self) -> bool:
        return self.small_m or self.b_first

    @property
    def accumulators(self) -> int:
        """A thread's."""
        return self.rows * self.columns // (self.groups * GROUP_WARPS * LANES)

    @property
    def mma_blocks(self) -> int:
        return (self.columns if self.swap_ab else self.rows) // self.groups // MMA_ROWS

    @property
    def can_split(self) -> bool:
        return self.teams == 1 and self.blocks_per_sm <= 2 and self.rows * self.columns <= MOST_SPLIT_ACCUMULATORS


SMALL_M = Shape(16, 64, k_blocks=2, blocks_per_sm=2, small_m=True)
SMALL_M_GATED = SMALL_M._replace(columns=128, k_blocks=1)
TALLER_ROWS = 32  # of the second small-M tile, where a GEMM has two
WIDE_PING_PONG = Shape(128, 160, teams=2)  # has no registers left for an epilogue that does any work
SEVENTHS = Shape(128, 112, teams=2)  # widths such as 3584 and 7168 leave SMs idle in any other tile
TILED = (  # most useful first: the last make room when a layer needs other kernels too
    Shape(128, 256, groups=2),
    Shape(128, 128, teams=2),
    Shape(64, 64, k_blocks=2),
    Shape(128, 192, groups=2),
    Shape(128, 96, groups=2),
    Shape(64, 96, k_blocks=2),
    Shape(128, 160, groups=2),
    Shape(128, 64, groups=2),
    Shape(64, 32, k_blocks=2),
    Shape(128, 224, groups=2),
)
GATHERED = (Shape(128, 128, groups=2), Shape(64, 64))  # a gathering producer needs its registers
# Promoted sums need a second set of accumulators, of one block.
PROMOTED = (
    Shape(256, 128, groups=2),
    Shape(128, 128, groups=2),
    Shape(128, 64, groups=2),
    Shape(64, 128),
    Shape(64, 64, k_blocks=2),
    Shape(64, 32, k_blocks=2),
)
TWO_FOUR = tuple(
    Shape(rows, columns, groups, k_blocks=2, b_first=True)
    for rows, columns, groups in ((128, 256, 2), (128, 128, 2), (64, 256, 2), (64, 128, 2), (64, 128, 1), (64, 64, 1))
)
# A weight that is dequantised in registers serves the more rows the taller its tile is. Most useful first.
DEQUANTISED = tuple(
    Shape(rows, columns, groups, k_blocks=1 if rows > 128 else 2, b_first=True)
    for rows, columns, groups in (
        *((256, 128, 2), (128, 128, 2), (64, 128, 2), (64, 64, 1), (128, 192, 3), (96, 128, 2), (128, 64, 1)),
        *((192, 128, 2), (128, 256, 2), (64, 256, 2), (64, 128, 1), (128, 128, 1)),
    )
)
DEQUANTISED_SMALL_M = (8, 8), (16, 4), (TALLER_ROWS, 4)  # rows, and the most K blocks in a stage
MMA_SYNC_ROWS = 16  # up to which it is multiplied by mma.sync
# Few blocks read each tile of an expert's weight, so L2's bandwidth binds, and large tiles gain more than usual.
GROUPED = (
    Shape(128, 256, groups=2),
    Shape(192, 192, groups=3),
    Shape(128, 192, groups=2),
    Shape(128, 128, teams=2),
    Shape(64, 128),
    Shape(64, 64, k_blocks=2),
)
BLOCK_SPARSE = (Shape(256, 128, groups=2), Shape(128, 128, groups=2), Shape(64, 128))  # as wide as its stored tiles
# Most of a convolution's tiles have few K tiles, so more warps share the epilogues.
CONVOLUTION = (
    Shape(128, 128, teams=2),
    Shape(192, 128, groups=3),
    Shape(64, 256, teams=2),
    Shape(256, 64, teams=2),
    Shape(64, 128, teams=3),
    Shape(128, 128, groups=2),
    Shape(128, 160, groups=2),
    Shape(128, 64, groups=2),
    Shape(64, 64, k_blocks=2),
)
GATHERED_CONVOLUTION = (Shape(128, 64, groups=2, k_blocks=2), Shape(128, 128, groups=2, k_blocks=2))
STEM = (Shape(192, 64, groups=3, k_blocks=4), Shape(192, 64, groups=3, k_blocks=2))
# Every shape that `warploom tune` tries, and so all that a tuning file may name, each with any cap on its stages.
# Files in use name them: add to these, but take none away.
TUNABLE = (
    *TILED,
    WIDE_PING_PONG,
    SEVENTHS,
    Shape(128, 128, groups=2),
    Shape(128, 64, groups=2, k_blocks=2),
    Shape(64, 64),
    Shape(64, 96),
    Shape(64, 128),
    Shape(64, 128, teams=2),
    Shape(256, 128, groups=2),
    Shape(256, 160, groups=2),
    Shape(64, 64, blocks_per_sm=2),
    *(shape._replace(rows=rows) for shape in (SMALL_M, SMALL_M_GATED) for rows in (8, 16, 32, 64)),
)
