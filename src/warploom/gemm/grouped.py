"""Grouped products: runs of x's rows, each by its own expert's weight, on the kernels of the plain product.

Which rows each expert has is known only on the device. An earlier kernel lists the tiles there, in an int32 table
[1 + most_row_tiles, 4]: first (number of tiles, 0, 0, 0), and then for each (expert, first row, one past the last row,
its place in a band: see raster.cuh).
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from warploom.gemm import candidates, cost
from warploom.gemm.build import build
from warploom.gemm.problem import SCALE_BLOCK, Form, Problem, Segment
from warploom.gemm.program import PRODUCT, Program, Step
from warploom.gemm.tiles import Tiling
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Launch
from warploom.runtime.target import Target


class Experts(NamedTuple):
    form: Form
    data: Layout  # [experts, N, K]
    scales: Layout | None = None


def grouped_problem(
    x: Layout,
    row_scales: Layout | None,
    experts: Experts,
    out: Layout,
    activation: str | None = None,
    gated: bool = False,
) -> Problem:
    """TMA must be able to address x, which is already quantised if the experts' form asks for that."""
    form, data, scales = experts
    width, parts = out.shape[-1], range(1 + gated)
    weights = tuple(data.narrow(1, part * width, width) for part in parts)
    grain = SCALE_BLOCK if form.block_scales else 1
    sides = (
        tuple((scales.narrow(1, part * width // grain, ceil_div(width, grain)),) for part in parts) if scales else ()
    )
    steps: list[Step] = [(PRODUCT, 0), (activation, 0)] if activation else [(PRODUCT, 0)]
    steps += [(PRODUCT, 1), ("mul", len(steps) - 1, len(steps))] * gated
    segment = Segment(0, weights, (None,) * len(parts), sides)
    return Problem(x, None, (segment,), Program(tuple(steps), ()), (), out, form=form, x_scales=row_scales)


@lru_cache(maxsize=4096)
def _best_by_rows(problem: Problem, device: Target) -> dict[int, tuple[float, Tiling]]:
    """The quickest tiling, with its time, for each height of tile."""
    offered = [
        tiling for variant in candidates.variants(problem) for tiling in candidates.tilings_of(problem, variant, device)
    ]
    timed = sorted(((cost.predict(problem, tiling, device), tiling) for tiling in offered), key=lambda each: -each[0])
    return {tiling.variant.shape.rows: (time, tiling) for time, tiling in timed}


def choose_together(problems: Sequence[Problem], device: Target) -> list[Tiling]:
    """Tilings of one height, so that the products can share a table. A few-row one wins, as for a plain product."""
    options = [_best_by_rows(problem, device) for problem in problems]
    heights = [rows for rows in options[0] if all(rows in each for each in options)]
    few = [rows for rows in heights if options[0][rows][1].variant.shape.few_rows]
    best = min(few or heights, key=lambda rows: sum(each[rows][0] for each in options))
    return [each[best][1] for each in options]


def every_grouped_tiling(problem: Problem) -> list[Tiling]:
    """One for each kernel that the problem could need with any number of rows. They serve only to compile."""
    return [Tiling(variant) for variant in candidates.variants(problem)]


def build_grouped(problem: Problem, tiling: Tiling, table: Layout) -> Launch:
    return build(replace(problem, row_tiles=table), tiling)
