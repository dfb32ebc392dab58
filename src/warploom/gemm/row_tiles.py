"""How many tiles x's rows make, which for experts only the device knows."""

import math
from statistics import NormalDist

from warploom.gemm.problem import Problem
from warploom.runtime.integers import ceil_div

ROUTER_SPREAD = 0.1


def most_row_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """However the rows fall to the experts."""
    busy = min(rows, experts)
    return busy + (rows - busy) // tile_rows


def likely_row_tiles(problem: Problem, tile_rows: int) -> int:
    """Experts' rows are taken to spread by chance, and by a tenth more that the router adds."""
    rows, busy = problem.rows, problem.busy_experts
    if problem.experts == 1:
        return ceil_div(rows, tile_rows)
    each = NormalDist(rows / busy, math.sqrt(rows / busy) + ROUTER_SPREAD * rows / busy)
    if each.stdev > tile_rows:  # the last tile is then half empty, on average
        return round(rows / tile_rows + busy / 2)
    return round(
        busy * (1 + sum(1 - each.cdf(edge) for edge in range(tile_rows, 2 * rows // busy + tile_rows, tile_rows)))
    )
