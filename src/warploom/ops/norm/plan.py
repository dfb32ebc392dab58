"""The launch of the stand-alone norm kernel, which also packs an x that TMA cannot address."""

from warploom.gemm.problem import VECTOR, NormLayout
from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Launch, assemble

WARPS = 4  # a block's, each with a row of its own


def plan_norm(x: Layout, norm: NormLayout | None, out: Layout) -> Launch:
    """`out` is dense. Where it is wider than x, the kernel fills the rest of each row with zeros."""
    arguments = Record(
        "Arguments",
        x=view("XView", x, vector=VECTOR, general=True),
        norm=norm and norm.record(),
        out=Address.of(out),
        pitch=out.shape[-1],
        rows=x.rows,
        width=x.shape[-1],
    )
    constants = {
        "Element": x.dtype,
        "WARPS": WARPS,
        "BATCH": 4 if x.whole_vectors(VECTOR) else 1,
        "NORMALISE": bool(norm),
        "OUT_VECTORS": out.whole_vectors(VECTOR),
    }
    kernel, packed = assemble("normalise_rows", "ops/norm/kernel.cuh", constants, arguments)
    return Launch(kernel, packed, clusters=-(-x.rows // WARPS), threads=32 * WARPS)
