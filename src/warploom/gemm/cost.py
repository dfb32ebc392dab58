"""Chooses a tiling by predicting each one's time. Nothing is measured here.

Times are in microseconds. The constants are a least-squares fit to about 5,000 timings of tilings on an H100 SXM,
except GATHER_LINE and UNALIGNED_STORE, which are estimates.
"""

from functools import lru_cache

from warploom.gemm.menu import resident_clusters, tilings
from warploom.gemm.problem import Problem
from warploom.gemm.tiles import Tiling
from warploom.runtime.device import Device

LAUNCH, FEW_ROWS_LAUNCH = 1.69, 1.41
CLUSTER_PEER = 0.077  # for each further block of a cluster
NO_ROOM_FOR_NEXT = 0.7  # when the next few-row kernel cannot move in beside this one
# For one slab of K:
MULTIPLY = 1.76e-5  # for each accumulator
AT_POWER_LIMIT = 1.19  # times that, when every SM multiplies
SM_LINE = 6.6e-4  # for each line that an SM takes in
L2_LINE = 1.65e-5  # for each line that L2 sends out
GATHER_LINE = 1.2e-2
FEW_ROWS_STEP = 0.17  # its products do not overlap
GPCS = 8  # the SMs of one share a line that they ask for at the same time
MEMORY, READ_ONCE = 1.12, 0.92  # times the time at the card's bandwidth; and times that, for an evict-first weight
# For 128 x 128 results, with two warpgroups at work:
RESULTS = 128 * 128
STORE, UNALIGNED_STORE, MATRIX_OPERAND, SPLIT_SUM = 0.51, 2.0, 1.6, 1.83
CHEAP_STEP, COSTLY_STEP = 0.1, 1.45


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are close slow one another."""
    return sum(time**4 for time in times) ** 0.25


def _fetched_share(readers: float) -> float:
    """Of the requests for a line, those that reach L2: one for each GPC that holds a reader."""
    return GPCS * (1 - (1 - 1 / GPCS) ** readers) / readers


def _epilogue(problem: Problem) -> float:
    cheap, costly = problem.program.effort()
    matrices = sum(any(operand.strides[:-1]) and operand.strides[-1] != 0 for operand in problem.operands)
    store = STORE * problem.out.dtype.itemsize / 2 if problem.tma_stores else UNALIGNED_STORE
    return store + matrices * MATRIX_OPERAND + cheap * CHEAP_STEP + costly * COSTLY_STEP


def _memory(problem: Problem, tiling: Tiling, device: Device) -> float:
    weights = sum(weight.nbytes for weight in problem.weights) * (READ_ONCE if tiling.weight_read_once else 1)
    others = sum(layout.nbytes for layout in (problem.x, problem.out, *problem.operands))
    return MEMORY * (weights + others) / device.read_bandwidth * 1e6


def predict(problem: Problem, tiling: Tiling, device: Device) -> float:
    variant, shape = tiling.variant, tiling.variant.shape
    x_lines, tile = min(shape.rows, problem.x.rows), shape.rows * shape.columns
    across = min(tiling.unit_columns, max(1, tiling.clusters / tiling.band))
    l2_lines = tiling.splits * (
        x_lines * tiling.cluster_rows * _fetched_share(across)
        + shape.columns * tiling.cluster_columns * _fetched_share(tiling.clusters / across)
    )
    multiply = 0 if shape.few_rows else tile * MULTIPLY
    take_in = x_lines * SM_LINE + shape.columns * (GATHER_LINE if variant.gather else SM_LINE)
    step = shape.slabs * _slowest(multiply, take_in, l2_lines * tiling.clusters * L2_LINE)
    step += FEW_ROWS_STEP * shape.few_rows

    steps, units = -(-tiling.steps // tiling.splits), tiling.unit_rows * tiling.unit_columns
    blocks_an_sm = -(-tiling.clusters * tiling.cluster_blocks // device.sms)
    loop = steps * step * blocks_an_sm
    epilogue = (
        0 if shape.few_rows else shape.rows * variant.tile_columns / RESULTS * _epilogue(problem) * 2 / shape.groups
    )
    later_tile = max(loop, epilogue) if shape.teams > 1 else loop + epilogue
    one_block = loop + (-(-units // tiling.clusters) - 1) * later_tile
    whole_card = units * tiling.cluster_blocks * steps * shape.slabs * multiply * AT_POWER_LIMIT / device.sms

    fixed = (FEW_ROWS_LAUNCH if shape.few_rows else LAUNCH) + CLUSTER_PEER * (tiling.cluster_blocks - 1)
    if tiling.splits > 1:
        crowded = shape.few_rows and 2 * tiling.clusters > resident_clusters(shape, tiling.cluster_blocks, device)
        fixed += SPLIT_SUM * tile / RESULTS + NO_ROOM_FOR_NEXT * crowded
    return fixed + _slowest(one_block, whole_card, _memory(problem, tiling, device)) + epilogue


@lru_cache(maxsize=4096)
def choose(problem: Problem, device: Device) -> Tiling:
    return min(tilings(problem, device), key=lambda tiling: predict(problem, tiling, device))
