"""Every pipeline that warploom's kernels can run on, and every collective's protocol, for `warploom verify` and CI."""

from collections.abc import Iterator
from itertools import chain, product

from warploom.comm.protocols import Collective
from warploom.comm.protocols.world import KERNELS
from warploom.gemm import candidates
from warploom.gemm.problem import DENSE, Form
from warploom.gemm.shapes import CONVOLUTION, FEW_ROWS, FEW_ROWS_GATED, GATHERED, GROUPED, TUNABLE
from warploom.gemm.tiles import Variant, pipeline_of
from warploom.ops.attention.kernels import shapes as attention
from warploom.pipeline import Pipeline, Plan


def _variants() -> Iterator[Variant]:
    """The layout of the result changes only how much is staged, and so at most the number of stages."""
    gathered = (*GATHERED, *(shape._replace(blocks_per_sm=1) for shape in (FEW_ROWS, FEW_ROWS_GATED)))
    shapes = [(shape, False) for shape in TUNABLE] + [(shape, True) for shape in gathered]
    for (shape, gather), parts, out_bytes, fused, many in product(shapes, (1, 2), (2, 4), (False, True), (False, True)):
        if shape.columns // parts % (16 * parts) == 0 and (
            not fused or (shape.few_rows and shape.rows <= candidates.SCALED_ROWS)
        ):
            variant = Variant(shape, parts, out_bytes, gather, fused, many)
            yield from (variant, candidates.with_stages(variant, candidates.FEWEST_STAGES))


def _packed_variants() -> Iterator[Variant]:
    forms = (DENSE, Form("w8a16"), Form("2:4"), Form("blocks"), Form("w8a8", promote=False), Form("fp8"))
    for form, parts, out_bytes, fused, many in product(forms, (1, 2), (2, 4), (False, True), (False, True)):
        for shape in GROUPED if form == DENSE else candidates.packed_shapes(form, parts):
            if shape.columns // parts % 32 == 0 and (not fused or (form.halved and shape.few_rows)):
                yield Variant(shape, parts, out_bytes, False, fused, many, form)


def _convolution_variants() -> Iterator[Variant]:
    """A step of 8-bit operands has the bytes of a dense one."""
    for route, shapes in CONVOLUTION.items():
        for shape, out_bytes, residual in product(shapes, (1, 2), (False, True)):
            yield Variant(shape, 1, out_bytes, False, False, route=route, channels=True, staged_residual=residual)


def _structure(plan: Plan) -> object:
    """Plans that agree in this differ only in sizes and addresses, so one protocol stands for them all."""
    barriers = tuple(made._replace(offset=0) for made in plan._memory.barriers.values())
    uses = tuple((p.use.role.warps, p.use.kind, p.use.in_flight, len(p.use.buffers), p.phase) for p in plan._flow.uses)
    reuse = tuple(old.name for earlier in plan._memory.reuses.values() for old in earlier)
    return barriers, uses, reuse


def pipelines() -> list[Pipeline]:
    distinct: dict[object, Pipeline] = {}
    products = (pipeline_of(variant)[0] for variant in chain(_variants(), _packed_variants(), _convolution_variants()))
    for plan in chain(products, map(attention.pipeline_of, attention.every_shape())):
        distinct.setdefault(_structure(plan), plan.pipeline)
    return list(distinct.values())


def _collectives() -> list[Collective]:
    return [Collective(kernel) for kernel in KERNELS]
