"""Every way in which a problem may be laid over the card."""

from collections.abc import Iterator, Sequence

from warploom.gemm.im2col import Route
from warploom.gemm.norms import SCALED_ROWS as SCALED_ROWS
from warploom.gemm.norms import can_scale, fuses_norm, stays_resident
from warploom.gemm.problem import DENSE, SCALE_BLOCK, Form, Problem
from warploom.gemm.row_tiles import likely_row_tiles, most_row_tiles
from warploom.gemm.shapes import (
    BLOCK_SPARSE,
    CONVOLUTION,
    FEW_ROWS,
    FEW_ROWS_GATED,
    GATHERED,
    GROUPED,
    HALVED,
    PROMOTED,
    SEVENTHS,
    TILED,
    TUNABLE,
    WIDE_PING_PONG,
)
from warploom.gemm.tiles import LINE_BYTES, MMA_ROWS, SLAB, SPLITS, Shape, Tiling, Variant, pipeline_of
from warploom.runtime.integers import ceil_div
from warploom.runtime.target import Target

MAX_KERNELS = 12  # for all row counts of one layer, the norm's and the packer's included
LONGEST_EXACT = 2**31 // (128 * 128) - 1  # K, beyond which INT8's sums could wrap
LIKELY_FULL = 0.6  # the share of a few-row tile that an average expert may fill, so that few need a second
FEWEST_STAGES = 2
# With more accumulators than these, a thread has no registers for a bias or operands.
TILED_BESIDE_INPUTS, FEW_ROWS_BESIDE_INPUTS = 128, 32
BESIDE_SCALES = 96  # likewise, for a crowded epilogue of 8-bit products
CLUSTERS = ((1, 1), (2, 1), (1, 2))
# A cluster must fit in one GPC, so larger ones cannot reach every SM. These shares are an H100 SXM's.
REACHABLE_SMS = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 6: 0.78, 8: 0.91}
BAND_ROWS = 2048
FEWEST_STREAMING_SMS = 0.7  # the share of them that can keep the memory busy with one few-row block each
# What all the blocks together prefetch while the previous kernel ends. More would delay their first loads.
FEW_ROWS_PREFETCH, TILED_PREFETCH = 12 << 20, 5 << 20


def _kernel_form(problem: Problem) -> Form:
    form = problem.form
    promotes = {"fp8": form.promote or form.block_scales, "w8a8": problem.depth > LONGEST_EXACT, "bytes": False}
    return form._replace(promote=promotes.get(form.kind, DENSE.promote))


def _columns_suit(problem: Problem, variant: Variant) -> bool:
    shape, columns = variant.shape, variant.tile_columns
    if columns % variant.box_columns or (problem.form.block_scales and SCALE_BLOCK % columns):
        return False
    grain = SLAB if problem.transposed else SLAB // 4 * problem.parts
    return columns % (MMA_ROWS * shape.groups if shape.swapped else grain) == 0


def _variants(problem: Problem, shapes: Sequence[Shape]) -> list[Variant]:
    """Of the shapes whose columns suit the problem. Those with a fused norm come first."""
    fusing = [shape for shape in shapes if fuses_norm(problem, shape)]
    out_bytes, many_operands = problem.out.dtype.itemsize, len(problem.operands) > 1
    convolution = problem.route, problem.channels is not None, bool(problem.residual)
    every = [
        Variant(
            shape, problem.parts, out_bytes, problem.gather, fused, many_operands, _kernel_form(problem), *convolution
        )
        for fused, group in ((True, fusing), (False, shapes))
        for shape in group
    ]
    return [v for v in every if _columns_suit(problem, v)]


def packed_shapes(form: Form, parts: int) -> tuple[Shape, ...]:
    """For a quantised or sparse weight. A few-row step holds 16 KiB of it, as of a dense one."""
    few = FEW_ROWS_GATED if parts == 2 or form.kind == "blocks" else FEW_ROWS
    few = few._replace(slabs=few.slabs * (1 + form.halved))
    many = HALVED if form.halved else BLOCK_SPARSE if form.kind == "blocks" else PROMOTED if form.promote else TILED
    return few, few._replace(rows=SCALED_ROWS), *many


def _suits_sevenths(problem: Problem) -> bool:
    """Better than the tile of 192 columns, whose place it takes."""
    width, plain = problem.out.shape[-1], problem.parts == len(problem.segments) == 1 and not problem.transposed
    return plain and problem.tma_stores and width % SEVENTHS.columns == 0 and width % 192 != 0


def variants(problem: Problem) -> list[Variant]:
    """What the cost model chooses from. The same for any number of rows."""
    few = FEW_ROWS if problem.parts == 1 else FEW_ROWS_GATED
    if problem.channels is not None:
        return _variants(problem, CONVOLUTION[problem.route])
    if problem.gather:
        return _variants(problem, (few._replace(blocks_per_sm=1), *GATHERED))
    if problem.form != DENSE:
        shapes = packed_shapes(_kernel_form(problem), problem.parts)
        crowded = not problem.tma_stores if problem.grouped else problem.parts == 2 and problem.has_inputs
        if crowded and problem.form.activations:
            shapes = tuple(shape for shape in shapes if shape.accumulators <= BESIDE_SCALES)
        return _variants(problem, shapes)[: MAX_KERNELS - problem.copies_x]
    if problem.grouped:
        return _variants(problem, (few, few._replace(rows=SCALED_ROWS), *GROUPED))
    bare = not problem.has_inputs and problem.program.effort() == (0, 0) and problem.out.dtype == problem.x.dtype
    wide = {Shape(128, 160, groups=2): WIDE_PING_PONG} if bare and problem.tma_stores else {}
    if _suits_sevenths(problem):
        wide[Shape(128, 192, groups=2)] = SEVENTHS
    listed = _variants(problem, (few, *(wide.get(shape, shape) for shape in TILED)))
    if can_scale(problem):  # in place of the few-row kernel that follows a norm's own
        scaled = _variants(problem, (few._replace(rows=SCALED_ROWS),))[0]
        listed = [scaled if v.shape.few_rows and not v.fused_norm else v for v in listed]
    if not problem.norm:
        listed += _variants(problem, (few._replace(rows=8),))
    return listed[: MAX_KERNELS - problem.copies_x]


def tunable_variants(problem: Problem) -> list[Variant]:
    """What `warploom tune` chooses from, with as many stages as fit. The same for any number of rows."""
    if problem.gather or problem.form != DENSE:
        return variants(problem)
    roomy = [s for s in TUNABLE if s.accumulators <= (FEW_ROWS_BESIDE_INPUTS if s.few_rows else TILED_BESIDE_INPUTS)]
    return _variants(problem, roomy if problem.has_inputs else TUNABLE)


def stages_of(variant: Variant) -> int:
    return pipeline_of(variant)[0].stages


def with_stages(variant: Variant, most: int) -> Variant:
    """A cap that changes nothing is left out, so that one kernel has one description."""
    return variant if most >= stages_of(variant) else variant._replace(shape=variant.shape._replace(stages=most))


def resident_clusters(shape: Shape, cluster_blocks: int, device: Target) -> int:
    if device.grain:
        return device.resident_clusters(cluster_blocks, shape.blocks_per_sm)
    return int(device.sms * REACHABLE_SMS[cluster_blocks]) * shape.blocks_per_sm // cluster_blocks


def _prefetch_bytes(problem: Problem, variant: Variant) -> int:
    """A norm's loads queue behind the prefetches, which only a long product can make up for."""
    most = FEW_ROWS_PREFETCH if variant.shape.few_rows else TILED_PREFETCH
    return min(most, sum(weight.nbytes for weight in problem.weights) // 4) if problem.copies_x else most


def _holds_rows(problem: Problem, variant: Variant) -> bool:
    rows, shape = problem.rows, variant.shape
    if shape.few_rows and rows > shape.rows:
        return problem.grouped and rows / problem.busy_experts <= LIKELY_FULL * shape.rows
    return not variant.resident_x or stays_resident(problem, variant.shape)


def _clusters(problem: Problem, variant: Variant) -> Sequence[tuple[int, int]]:
    """Tiles one above the other may be different experts', and tiles side by side may skip different blocks."""
    if variant.shape.few_rows or variant.gather or variant.route != Route.TMA:
        return CLUSTERS[:1]
    barred = {(2, 1): problem.grouped, (1, 2): problem.form.kind == "blocks"}
    return [cluster for cluster in CLUSTERS if not barred.get(cluster)]


def tilings_of(problem: Problem, variant: Variant, device: Target) -> Iterator[Tiling]:
    """Every cluster and split of K with which this variant can compute the problem. There may be none."""
    if not _holds_rows(problem, variant):
        return
    shape = variant.shape
    tile_rows, tile_columns = likely_row_tiles(problem, shape.rows), problem.tiles_across(variant.tile_columns)
    steps = max(1, round(ceil_div(problem.depth, variant.step_depth) * problem.density))
    prefetch = _prefetch_bytes(problem, variant) / (shape.columns * variant.weight_slabs * LINE_BYTES)
    for high, wide in _clusters(problem, variant):
        if high > tile_rows or wide > tile_columns:
            continue
        unit_rows, unit_columns = ceil_div(tile_rows, high), ceil_div(tile_columns, wide)
        most_rows = most_row_tiles(problem.x.rows, problem.experts, shape.rows) if problem.grouped else unit_rows
        units, read_once = most_rows * unit_columns, unit_rows == 1
        for splits in SPLITS:
            if high * wide * splits not in REACHABLE_SMS:
                continue
            capacity = resident_clusters(shape, high * wide * splits, device)
            if splits > 1 and (splits > steps or units > capacity or not shape.can_split):
                continue
            # Bound by memory, blocks should finish together; bound by arithmetic, every SM should work.
            clusters = (
                ceil_div(units, ceil_div(units, capacity))
                if shape.few_rows and not problem.grouped
                else min(units, capacity)
            )
            # Widening takes more than one warpgroup of an SM to keep up with the memory.
            if (
                variant.resident_x
                and problem.form.kind != "w8a16"
                and FEWEST_STREAMING_SMS * device.sms <= units / 2
                and units <= capacity
            ):
                clusters = ceil_div(units, 2)  # one to an SM: all can start under the previous kernel, and leave room
            yield Tiling(
                variant,
                high,
                wide,
                splits,
                unit_rows,
                unit_columns,
                steps,
                clusters,
                band=1 if problem.grouped else min(unit_rows, BAND_ROWS // (shape.rows * high)),
                prefetch_steps=round(prefetch / (clusters * wide * splits)) if read_once else 0,
                experts=problem.busy_experts,
            )


def tilings(problem: Problem, device: Target) -> list[Tiling]:
    """Few rows have a kernel of their own, which takes the norm in where it can."""
    usable = [v for v in variants(problem) if _holds_rows(problem, v)]
    usable = [v for v in usable if v.fused_norm][:1] or [v for v in usable if v.shape.few_rows] or usable
    return [tiling for variant in usable for tiling in tilings_of(problem, variant, device)]
