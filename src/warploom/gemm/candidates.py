"""The candidate configurations of a problem: every way in which it may be laid over the GPU."""

from collections.abc import Iterable, Iterator, Sequence

from warploom.gemm import shapes
from warploom.gemm.policies.operand_a import for_norm
from warploom.gemm.problem import Problem, most_row_tiles
from warploom.gemm.shapes import SEVENTHS, SMALL_M, TUNABLE, Shape
from warploom.gemm.tiles import SPLITS, Tiling, Variant, pipeline_of
from warploom.gemm.wgmma import MMA_ROWS, SLAB
from warploom.runtime.integers import ceil_div
from warploom.runtime.target import Target

MAX_KERNELS = 12  # for all row counts of one layer, the norm's and the packer's included
LIKELY_FULL = 0.6  # the share of a small-M tile that an average expert may fill, so that few need a second
FEWEST_STAGES = 2
# With more accumulators than these, a thread has no registers for a bias or operands.
TILED_BESIDE_INPUTS, SMALL_M_BESIDE_INPUTS = 128, 32
BESIDE_SCALES = 96  # likewise, for a crowded epilogue of an 8-bit GEMM
BAND_ROWS = 2048
FEWEST_STREAMING_SMS = 0.7  # the share of them that can keep the memory busy with one small-M block each
# What all the blocks together prefetch while the previous kernel ends. More would delay their first loads.
SMALL_M_PREFETCH, TILED_PREFETCH = 12 << 20, 5 << 20


def columns_suit(variant: Variant) -> bool:
    shape, columns = variant.shape, variant.tile_columns
    grain = MMA_ROWS * shape.groups if shape.swap_ab else SLAB // 4 * variant.parts
    return columns % grain == 0 and columns % variant.box_columns == 0 and variant.b.suits(columns)


def _variants(problem: Problem, tiles: Sequence[Shape]) -> list[Variant]:
    """Of the shapes whose columns suit the problem. Those with a fused norm come first."""
    x, norm = problem.x, problem.norm
    fused = [(shape, a) for shape in tiles if norm and (a := for_norm(problem.b, shape)) and a.fuses(x, norm)]
    result = problem.out.dtype.itemsize, len(problem.operands) > 1, bool(problem.channels), bool(problem.residual)
    every = [*fused, *((shape, problem.a) for shape in tiles)]
    return list(filter(columns_suit, (Variant(shape, a, problem.b, problem.parts, *result) for shape, a in every)))


def _suits_sevenths(problem: Problem) -> bool:
    """Better than the tile of 192 columns, whose place it takes."""
    width, plain = problem.out.shape[-1], problem.parts == len(problem.segments) == 1 and not problem.b.transposed
    return plain and problem.tma_stores and width % SEVENTHS.columns == 0 and width % 192 != 0


def variants(problem: Problem) -> list[Variant]:
    """What the cost model chooses from. The same for any number of rows."""
    small = SMALL_M if problem.parts == 1 else shapes.SMALL_M_GATED
    taller = small._replace(rows=shapes.TALLER_ROWS)
    if problem.channels:
        return _variants(problem, problem.a.convolution_shapes)
    if tiles := (problem.b.expert_shapes if problem.routed else problem.b.shapes)(small):
        crowded = not problem.tma_stores if problem.grouped else problem.parts == 2 and problem.has_inputs
        if crowded and problem.b.activations:
            tiles = tuple(shape for shape in tiles if shape.accumulators <= BESIDE_SCALES)
        return _variants(problem, tiles)[: MAX_KERNELS - problem.copies_x]
    if problem.grouped:
        return _variants(problem, (small, taller, *shapes.GROUPED))
    bare = not problem.has_inputs and problem.program.effort() == (0, 0) and problem.out.dtype == problem.x.dtype
    wide = {Shape(128, 160, groups=2): shapes.WIDE_PING_PONG} if bare and problem.tma_stores else {}
    if _suits_sevenths(problem):
        wide[Shape(128, 192, groups=2)] = SEVENTHS
    listed = _variants(problem, (small, *(wide.get(shape, shape) for shape in shapes.TILED)))
    streamed = _variants(problem, (taller,))[0]
    if streamed.a.fused_norm:  # in place of the small-M kernel that follows a norm's own
        listed = [streamed if v.shape.small_m and not v.a.fused_norm else v for v in listed]
    if not problem.norm:
        listed += _variants(problem, (small._replace(rows=8),))
    return listed[: MAX_KERNELS - problem.copies_x]


def tunable_variants(problem: Problem) -> list[Variant]:
    """What `warploom tune` chooses from, with as many stages as fit. The same for any number of rows."""
    if problem.b.shapes(SMALL_M):
        return variants(problem)
    roomy = [s for s in TUNABLE if s.accumulators <= (SMALL_M_BESIDE_INPUTS if s.small_m else TILED_BESIDE_INPUTS)]
    return _variants(problem, roomy if problem.has_inputs else TUNABLE)


def stages_of(variant: Variant) -> int:
    return pipeline_of(variant)[0].stages


def with_stages(variant: Variant, most: int) -> Variant:
    """A cap that changes nothing is left out, so that one kernel has one description."""
    return variant if most >= stages_of(variant) else variant._replace(shape=variant.shape._replace(stages=most))


def _prefetch_bytes(problem: Problem, shape: Shape) -> int:
    """A norm's loads queue behind the prefetches, which only a long GEMM can make up for."""
    most = SMALL_M_PREFETCH if shape.small_m else TILED_PREFETCH
    return min(most, sum(weight.nbytes for weight in problem.weights) // 4) if problem.copies_x else most


def _holds_rows(problem: Problem, variant: Variant) -> bool:
    rows, shape = problem.rows, variant.shape
    if shape.small_m and rows > shape.rows:
        return problem.grouped and rows / problem.busy_experts <= LIKELY_FULL * shape.rows
    return variant.a.holds(problem.x, problem.norm, shape)


def _clusters(problem: Problem, variant: Variant, units: int, capacity: int, target: Target) -> int:
    """Bound by memory, blocks should finish together; bound by arithmetic, every SM should work."""
    # Dequantising takes more than one warpgroup of an SM to keep up with the memory.
    if variant.a.resident and not variant.b.dequantises and 2 * FEWEST_STREAMING_SMS * target.sms <= units <= capacity:
        return ceil_div(units, 2)  # one to an SM: all can start under the previous kernel, and leave room
    if variant.shape.small_m and not problem.grouped:
        return ceil_div(units, ceil_div(units, capacity))
    return min(units, capacity)


def _tilings(problem: Problem, variant: Variant, target: Target) -> Iterator[Tiling]:
    shape = variant.shape
    tile_rows = problem.likely_row_tiles(shape.rows)
    tile_columns = sum(ceil_div(segment.width, variant.tile_columns) for segment in problem.segments)
    density = variant.b.density(problem.segments, problem.depth)
    k_tiles = max(1, round(ceil_div(problem.depth, variant.tile_depth) * density))
    prefetch = _prefetch_bytes(problem, shape) / variant.b_bytes
    for high, wide in shapes.CLUSTERS[problem.schedule] if variant.multicasts else [(1, 1)]:
        if high > (tile_rows if variant.b.multicasts else 1) or wide > tile_columns:
            continue
        unit_rows, unit_columns = ceil_div(tile_rows, high), ceil_div(tile_columns, wide)
        most_rows = most_row_tiles(problem.x.rows, problem.experts, shape.rows) if problem.routed else unit_rows
        units = most_rows * unit_columns
        band = 1 if problem.grouped else min(unit_rows, BAND_ROWS // (shape.rows * high))
        for splits in SPLITS:
            capacity = target.resident_clusters(high * wide * splits, shape.blocks_per_sm)
            if splits > 1 and (splits > k_tiles or units > capacity or not shape.can_split):
                continue
            if shape.blocks_per_sm > 2 and units > capacity:  # with so few stages, it gains only as a single wave
                continue
            clusters = _clusters(problem, variant, units, capacity, target)
            early = round(prefetch / (clusters * wide * splits)) if unit_rows == 1 else 0
            sizes = unit_rows, unit_columns, k_tiles, clusters, band, early, problem.busy_experts
            yield Tiling(variant, high, wide, splits, *sizes)


def tilings_of(problem: Problem, variants: Iterable[Variant], target: Target) -> list[Tiling]:
    """Every cluster and split-K with which these variants can compute the problem. There may be none."""
    return [tiling for v in variants if _holds_rows(problem, v) for tiling in _tilings(problem, v, target)]


def tilings(problem: Problem, target: Target) -> list[Tiling]:
    """Small M has tiles of its own, which fuse the norm where they can."""
    usable = [v for v in variants(problem) if _holds_rows(problem, v)]
    usable = [v for v in usable if v.a.fused_norm][:1] or [v for v in usable if v.shape.small_m] or usable
    return tilings_of(problem, usable, target)
