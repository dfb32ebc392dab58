"""Chooses a tiling by predicting each one's time. Nothing is measured here.

Times are in microseconds. The constants were fitted to about 5,000 timings of tilings on an H100 SXM, for the best
choices first and accurate times second. GATHER_LINE, UNALIGNED_STORE and LONE_WARPGROUP are estimates. PROMOTION and
the times of B's policies were read off a few dozen timings. Those for convolutions were fitted to about 1,200, and
those for weight-only formats to about 1,500.
"""

from collections.abc import Sequence
from functools import lru_cache

from warploom.gemm.candidates import FEWEST_STREAMING_SMS, tilings, tilings_of, variants
from warploom.gemm.problem import Problem
from warploom.gemm.tiles import Tiling, Variant
from warploom.runtime.integers import ceil_div
from warploom.runtime.target import Target

LAUNCH = 0.56
SMALL_M_LAUNCH, SMALL_M_ROW = 0.43, 0.03
CLUSTER_PEER = 0.125  # for each further block of a cluster
NO_ROOM_FOR_NEXT, SMALL_M_NO_ROOM = 0.3, 1.0  # when the next kernel cannot move in before this one ends
SPLIT = 0.42
# For one iteration of the mainloop:
ISSUE = 0.125  # the least that a producer and a consumer take to go round their loops
SMALL_M_ITERATION = 0.16  # its MMAs do not overlap
MULTICAST = 1.036  # times the iteration, since each block waits for the slower
SHARED_STREAM = 0.975  # times that of ping-pong consumers, when a pair shares a weight that is too large for L2
BRIEF_TILES = 4  # a block's; with more, the power that multicast saves makes up for that
# For one K block:
MULTIPLY = 1.81e-5  # for each accumulator
SM_LINE = 8.6e-4  # for each line that an SM takes in
L2_LINE = 1.69e-5  # for each line that L2 sends out
GATHER_LINE = 1.2e-2
PROMOTION, LONE_WARPGROUP = 1.1, 1.5
READ_ONCE = 0.885  # times the memory's time, for an evict-first weight
UNHIDDEN = 0.096  # of the mainloops' time, which adds to the slowest limit
# For a weight-only B, in place of those:
DEQUANTISED_ITERATION, DEQUANTISED_MULTIPLY = 0.025, 1.51e-5
UPCAST_ROWS, LONE_UPCAST_ROWS = 30, 50  # upcasting takes as long as so many more rows; more, for a lone warpgroup
ROUTED_UNHIDDEN = 0.5  # small-M experts' blocks start late, and must catch up with what has been prefetched
# For one tile:
EPILOGUE_START = 0.29
RESTART = 1.0  # of the tensor cores, after an epilogue that no other consumer covered
# For 128 x 128 results, with two warpgroups at work:
RESULTS = 128 * 128
STORE, PAIRED_STORE, UNALIGNED_STORE, MATRIX_OPERAND, SPLIT_SUM = 0.36, 0.9, 2.0, 1.08, 2.13
CHEAP_STEP, COSTLY_STEP = 0.05, 1.5
# For a convolution's tile:
CHANNELS_START = 1.6
STAGED_RESIDUAL = 0.6  # beside STORE
LONE_BLOCK = 1.02  # times a later tile, with no multicast


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are close slow one another."""
    return sum(time**4 for time in times) ** 0.25


def _fetched_share(readers: float, gpcs: int) -> float:
    """Of the requests for a line, those that reach L2: one for each GPC that holds a reader, since its SMs share."""
    return gpcs * (1 - (1 - 1 / gpcs) ** readers) / readers


def _epilogue(problem: Problem, swap_ab: bool) -> float:
    cheap, costly = problem.program.effort()
    matrices = sum(any(operand.strides[:-1]) and operand.strides[-1] != 0 for operand in problem.operands)
    store = STORE * problem.out.dtype.itemsize / 2 if problem.tma_stores and not swap_ab else UNALIGNED_STORE
    store = PAIRED_STORE if problem.b.dequantises else store
    store += STAGED_RESIDUAL * bool(problem.residual)
    return store + matrices * MATRIX_OPERAND + cheap * CHEAP_STEP + costly * COSTLY_STEP


def _memory(problem: Problem, tiling: Tiling, target: Target) -> float:
    weights = problem.weight_bytes * (READ_ONCE if tiling.weight_read_once else 1)
    others = sum(layout.nbytes for layout in (problem.x, problem.out, problem.residual, *problem.operands) if layout)
    return (weights + others) / target.read_bandwidth * 1e6


def _effort(variant: Variant) -> float:
    """Of a K block's MMAs, beside a dense one's. A lone warpgroup has none to cover its waits."""
    stalls = LONE_WARPGROUP if not variant.in_flight and variant.shape.groups == 1 else 1
    return stalls * (PROMOTION if variant.b.promote else variant.b.mma_time)


def _busy_share(problem: Problem, tiling: Tiling) -> float:
    """Of the warpgroups in a grouped GEMM, where those with no rows sit a tile out."""
    shape = tiling.variant.shape
    if not problem.grouped or shape.swap_ab:
        return 1
    return min(1, problem.likely_row_tiles(shape.rows // shape.groups) / (tiling.unit_rows * shape.groups))


def _dequantising_iteration(variant: Variant, target: Target) -> float:
    """A weight-only B takes longer to upcast and multiply than to load."""
    shape = variant.shape
    rows = shape.rows + (UPCAST_ROWS if shape.groups > 1 else LONE_UPCAST_ROWS)
    return shape.k_blocks * rows * shape.columns * DEQUANTISED_MULTIPLY / target.tensor_rate + DEQUANTISED_ITERATION


def _iteration(problem: Problem, tiling: Tiling, target: Target) -> float:
    shape = tiling.variant.shape
    if problem.b.dequantises:
        return _dequantising_iteration(tiling.variant, target)
    x_lines = min(shape.rows, problem.rows)
    weight_lines = shape.columns / problem.b.compression
    band = tiling.unit_rows / tiling.experts if problem.grouped else tiling.band
    across = min(tiling.unit_columns, max(1, tiling.clusters / band))
    down = min(tiling.clusters / across, band) if problem.grouped else tiling.clusters / across
    l2_lines = x_lines * tiling.cluster_rows * _fetched_share(across, target.gpcs)
    l2_lines += weight_lines * tiling.cluster_columns * _fetched_share(down, target.gpcs)
    mmas = shape.rows * shape.columns * MULTIPLY * _effort(tiling.variant) * _busy_share(problem, tiling)
    k_block = _slowest(
        0 if shape.small_m else mmas / target.tensor_rate,
        x_lines * SM_LINE + weight_lines * (SM_LINE if problem.b.by_tma else GATHER_LINE),
        l2_lines * tiling.splits * tiling.clusters * L2_LINE,
        ISSUE / shape.k_blocks,
    )
    brief = tiling.unit_rows * tiling.unit_columns <= BRIEF_TILES * tiling.clusters
    coupled = tiling.cluster_rows * tiling.cluster_columns > 1 and brief
    if shape.teams > 1 and tiling.cluster_rows > 1 and not brief and not problem.b.activations:
        k_block *= SHARED_STREAM if problem.weight_bytes > target.l2_bytes else 1
    return shape.k_blocks * k_block * (MULTICAST if coupled else 1) + SMALL_M_ITERATION * shape.small_m


def _overhead(tiling: Tiling, target: Target) -> float:
    shape = tiling.variant.shape
    crowded = 2 * tiling.clusters > target.resident_clusters(tiling.cluster_blocks, shape.blocks_per_sm)
    if shape.small_m:
        # Blocks that normalise first, and are too few to keep the memory busy, gain more from a first split than that.
        free_splits = 2 if tiling.variant.a.resident and tiling.clusters < FEWEST_STREAMING_SMS * target.sms else 1
        launch = SMALL_M_LAUNCH + shape.rows * SMALL_M_ROW + SMALL_M_NO_ROOM * (crowded and tiling.splits > free_splits)
    else:
        launch = LAUNCH + NO_ROOM_FOR_NEXT * crowded
    return launch + CLUSTER_PEER * (tiling.cluster_blocks - 1)


def predict(problem: Problem, tiling: Tiling, target: Target) -> float:
    shape = tiling.variant.shape
    results = min(shape.rows, problem.rows) * tiling.variant.tile_columns / RESULTS
    epilogue = 0 if shape.small_m else EPILOGUE_START + results * _epilogue(problem, shape.swap_ab) * 2 / shape.groups
    split = SPLIT + SPLIT_SUM * results * problem.parts if tiling.splits > 1 else 0
    loop = ceil_div(tiling.k_tiles, tiling.splits) * _iteration(problem, tiling, target)
    if not shape.small_m:  # blocks that share an SM share its tensor cores
        loop *= ceil_div(tiling.clusters * tiling.cluster_blocks, target.sms)
    later_tiles = ceil_div(tiling.unit_rows * tiling.unit_columns, tiling.clusters) - 1
    if problem.b.dequantises and shape.small_m:
        # Among a model's other kernels, the shortest mainloop wins: blocks land two to an SM however few they are.
        return loop * (1 + later_tiles) + split
    if problem.channels:  # the loop may be so short that the consumers' epilogues overlap one another
        whole = CHANNELS_START + loop + epilogue
        each = _slowest(loop, whole / shape.teams) if shape.teams > 1 else whole
        loops, pauses = loop + later_tiles * each * (LONE_BLOCK if tiling.cluster_blocks == 1 else 1), 0.0
    elif shape.teams > 1:
        loops, pauses = loop + later_tiles * max(loop, epilogue), 0.0
    else:
        loops, pauses = loop + later_tiles * loop, later_tiles * (epilogue + RESTART * (not problem.grouped))
    unhidden = ROUTED_UNHIDDEN if shape.small_m and problem.routed else UNHIDDEN
    main = _slowest(loops, _memory(problem, tiling, target)) + unhidden * loop * (1 + later_tiles)
    return _overhead(tiling, target) + main + pauses + split + epilogue


@lru_cache(maxsize=4096)
def choose(problem: Problem, target: Target) -> Tiling:
    return min(tilings(problem, target), key=lambda tiling: predict(problem, tiling, target))


@lru_cache(maxsize=4096)
def _best_by_rows(problem: Problem, target: Target) -> dict[int, tuple[float, Tiling]]:
    """The quickest tiling, with its time, for each height of tile."""
    offered = tilings_of(problem, variants(problem), target)
    timed = sorted(((predict(problem, tiling, target), tiling) for tiling in offered), key=lambda each: -each[0])
    return {tiling.variant.shape.rows: (time, tiling) for time, tiling in timed}


def choose_together(problems: Sequence[Problem], target: Target) -> list[Tiling]:
    """Tilings of one height, so that grouped GEMMs can share a table. A small-M one wins, as for a plain GEMM."""
    options = [_best_by_rows(problem, target) for problem in problems]
    heights = [rows for rows in options[0] if all(rows in each for each in options)]
    small = [rows for rows in heights if options[0][rows][1].variant.shape.small_m]
    best = min(small or heights, key=lambda rows: sum(each[rows][0] for each in options))
    return [each[best][1] for each in options]
