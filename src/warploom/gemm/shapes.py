"""The tile shapes that each kind of product may use."""

from warploom.gemm.im2col import Route
from warploom.gemm.tiles import Shape

FEW_ROWS = Shape(16, 64, slabs=2, blocks_per_sm=2, few_rows=True)
FEW_ROWS_GATED = FEW_ROWS._replace(columns=128, slabs=1)
WIDE_PING_PONG = Shape(128, 160, teams=2)  # has no registers left for an epilogue that does any work
SEVENTHS = Shape(128, 112, teams=2)  # widths such as 3584 and 7168 leave SMs idle in any other tile
TILED = (  # most useful first: the last make room when a layer needs other kernels too
    Shape(128, 256, groups=2),
    Shape(128, 128, teams=2),
    Shape(64, 64, slabs=2),
    Shape(128, 192, groups=2),
    Shape(128, 96, groups=2),
    Shape(64, 96, slabs=2),
    Shape(128, 160, groups=2),
    Shape(128, 64, groups=2),
    Shape(64, 32, slabs=2),
    Shape(128, 224, groups=2),
)
GATHERED = (Shape(128, 128, groups=2), Shape(64, 64))  # a gathering loader needs its registers
# Promoted sums need a second set of accumulators, of one block.
PROMOTED = (
    Shape(256, 128, groups=2),
    Shape(128, 128, groups=2),
    Shape(128, 64, groups=2),
    Shape(64, 128),
    Shape(64, 64, slabs=2),
    Shape(64, 32, slabs=2),
)
HALVED = tuple(
    Shape(rows, columns, groups, slabs=2, weight_first=True)
    for rows, columns, groups in ((128, 256, 2), (128, 128, 2), (64, 256, 2), (64, 128, 2), (64, 128, 1), (64, 64, 1))
)
# Few blocks read each tile of an expert's weight, so L2's bandwidth binds, and large tiles gain more than usual.
GROUPED = (
    Shape(128, 256, groups=2),
    Shape(192, 192, groups=3),
    Shape(128, 192, groups=2),
    Shape(128, 128, teams=2),
    Shape(64, 128),
    Shape(64, 64, slabs=2),
)
BLOCK_SPARSE = (Shape(256, 128, groups=2), Shape(128, 128, groups=2), Shape(64, 128))  # as wide as its stored tiles
# Most of a convolution's tiles have few steps, so more warps share the epilogues.
CONVOLUTION = {
    Route.TMA: (
        Shape(128, 128, teams=2),
        Shape(192, 128, groups=3),
        Shape(64, 256, teams=2),
        Shape(256, 64, teams=2),
        Shape(64, 128, teams=3),
        Shape(128, 128, groups=2),
        Shape(128, 160, groups=2),
        Shape(128, 64, groups=2),
        Shape(64, 64, slabs=2),
    ),
    Route.GATHERED: (Shape(128, 64, groups=2, slabs=2), Shape(128, 128, groups=2, slabs=2)),
    Route.DIRECT: (Shape(192, 64, groups=3, slabs=4), Shape(192, 64, groups=3, slabs=2)),
}
# Every shape that `warploom tune` tries, and so all that a tuning file may name, each with any cap on its stages.
# Files in use name them: add to these, but take none away.
TUNABLE = (
    *TILED,
    WIDE_PING_PONG,
    SEVENTHS,
    Shape(128, 128, groups=2),
    Shape(128, 64, groups=2, slabs=2),
    Shape(64, 64),
    Shape(64, 96),
    Shape(64, 128),
    Shape(64, 128, teams=2),
    Shape(256, 128, groups=2),
    Shape(256, 160, groups=2),
    Shape(64, 64, blocks_per_sm=2),
    *(shape._replace(rows=rows) for shape in (FEW_ROWS, FEW_ROWS_GATED) for rows in (8, 16, 32, 64)),
)
