"""Grouped GEMMs: runs of x's rows, each by its own expert's weight.

Which rows each expert has is known only on the device. An earlier kernel lists the tiles there, in an int32 table
[1 + most_row_tiles, 4]: first (number of tiles, 0, 0, 0), and then for each (expert, first row, one past the last row,
its place in a band: see raster.cuh).
"""

from collections.abc import Sequence
from functools import lru_cache

from warploom.gemm import candidates, cost
from warploom.gemm.problem import Problem
from warploom.gemm.tiles import Tiling
from warploom.runtime.target import Target


@lru_cache(maxsize=4096)
def _best_by_rows(problem: Problem, target: Target) -> dict[int, tuple[float, Tiling]]:
    """The quickest tiling, with its time, for each height of tile."""
    offered = candidates.tilings_of(problem, candidates.variants(problem), target)
    timed = sorted(((cost.predict(problem, tiling, target), tiling) for tiling in offered), key=lambda each: -each[0])
    return {tiling.variant.shape.rows: (time, tiling) for time, tiling in timed}


def choose_together(problems: Sequence[Problem], target: Target) -> list[Tiling]:
    """Tilings of one height, so that the GEMMs can share a table. A small-M one wins, as for a plain GEMM."""
    options = [_best_by_rows(problem, target) for problem in problems]
    heights = [rows for rows in options[0] if all(rows in each for each in options)]
    small = [rows for rows in heights if options[0][rows][1].variant.shape.small_m]
    best = min(small or heights, key=lambda rows: sum(each[rows][0] for each in options))
    return [each[best][1] for each in options]
