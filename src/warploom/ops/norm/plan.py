"""The launch of the stand-alone norm kernel, which also quantises, scatters or packs the x of a GEMM."""

from typing import Any

import torch

from warploom.gemm.norm import NormLayout
from warploom.gemm.policies.operand_b import LARGEST
from warploom.pipeline.registers import LANES
from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR, Layout
from warploom.runtime.plan import Launch, assemble

MAX_ROW_WARPS = 16
SHORT_ROWS = 4  # to a block, when each needs one warp
MAX_BATCH = 4  # vectors in flight a thread


def norm_layout(layouts: Any) -> NormLayout | None:
    """From a Norm among a call's layouts, or None."""
    return layouts and NormLayout(layouts._centre, layouts.weight, layouts.bias, layouts.eps.slot)


def row_arguments(
    x: Layout,
    norm: NormLayout | None,
    out: Layout,
    *,
    scales: Layout | None = None,
    places: Layout | None = None,
    adds: bool = False,
    factor: Layout | None = None,
    next_norm: NormLayout | None = None,
    normed: Layout | None = None,
    warps: int | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The constants and fields that rows.cuh reads, for so many warps to a row, or as few as will do.

    `out` is dense. Where it is wider than x, up to a whole vector, the kernel fills the rest of each row with zeros.

    scales: where an 8-bit `out` gets each row's scale.
    places: equally many for each row of x, the rows of `out` that it goes to. A negative one is skipped.
    adds: the result is added to what `out` holds, and the sum is multiplied by `factor`, which has one element.
    next_norm, normed: an RMSNorm of that sum, and where it goes, laid out as `out` is.
    """
    width = x.shape[-1]
    norm = norm if width else None
    # Unaligned or fp32 vectors take twice the registers or more, as does an addend.
    compact = all(t.whole_vectors(VECTOR) and t.dtype == x.dtype for t in (x, *(norm.parameters if norm else ())))
    most = MAX_BATCH if compact and not adds else MAX_BATCH // 2
    sweeps = max(1, ceil_div(width, LANES * VECTOR))
    warps = warps or min(MAX_ROW_WARPS, ceil_div(sweeps, most))
    batch, block_rows = min(most, ceil_div(sweeps, warps)), SHORT_ROWS if warps == 1 else 1
    constants = {
        "Element": x.dtype,
        "ROW_WARPS": warps,
        "BLOCK_ROWS": block_rows,
        "BATCH": batch,
        "ONE_BATCH": warps * batch >= sweeps,
        "NORMALISE": bool(norm),
        "OUT_LIMIT": LARGEST.get(out.dtype, 0),
        "OUT_VECTORS": out.whole_vectors(VECTOR),
    }
    return constants, dict(
        x=view("XView", x, vector=VECTOR, general=True),
        norm=norm and norm.record(),
        out=Address.of(out._replace(dtype=torch.uint8) if scales else out),
        addend=view("Addend", out, vector=VECTOR, general=True) if adds else None,
        factor=factor and Address.of(factor),
        next_norm=next_norm and next_norm.record("Next"),
        normed=normed and Address.of(normed),
        scales=scales and Address.of(scales),
        places=places and Address.of(places),
        copies=places and places.shape[0] // max(1, x.rows),
        pitch=out.shape[-1],
        rows=x.rows,
        width=width,
    )


def plan_norm(x: Layout, norm: NormLayout | None, out: Layout, **options: Any) -> Launch:
    constants, fields = row_arguments(x, norm, out, **options)
    warps, block_rows = constants["ROW_WARPS"], constants["BLOCK_ROWS"]
    kernel, packed = assemble("normalise_rows", "ops/norm/kernel.cuh", constants, Record("Arguments", **fields))
    return Launch(kernel, packed, clusters=ceil_div(x.rows, block_rows), threads=LANES * warps * block_rows)
