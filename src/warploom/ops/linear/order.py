"""Activation order: a first kernel puts x's columns in the order in which the weight stores its own."""

from warploom.pipeline.registers import LANES
from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.integers import ceil_div, round_up
from warploom.runtime.layout import VECTOR, Layout
from warploom.runtime.plan import Constants, Launch, assemble

MOST_THREADS = 512
MOST_STAGED = 1 << 16  # bytes of a row. A longer one is gathered from global memory


def plan_gather(x: Layout, order: Layout, out: Layout, row_tiles: Layout | None = None) -> Launch:
    """out[row, i] = x[row, order[i]], or 0 where that is -1. `out` is dense.

    row_tiles: a grouped GEMM's table, by which each row takes its own expert's order. Rows of no expert are skipped.
    """
    width, depth = x.shape[-1], order.shape[-1]
    row_bytes = round_up(width, VECTOR) * x.dtype.itemsize
    staged = row_bytes <= MOST_STAGED
    constants: Constants = {"Element": x.dtype, "MOST_THREADS": MOST_THREADS, "STAGED": staged}
    arguments = Record(
        "Arguments",
        x=view("XView", x, vector=VECTOR, general=True),
        order=Address.of(order),
        out=Address.of(out),
        row_tiles=row_tiles and Address.of(row_tiles),
        width=width,
        depth=depth,
    )
    kernel, packed = assemble("gather_columns", "ops/linear/order.cuh", constants, arguments)
    threads = min(MOST_THREADS, ceil_div(depth, LANES * VECTOR) * LANES)
    return Launch(kernel, packed, x.rows, threads, row_bytes * staged)
