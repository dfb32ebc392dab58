"""Every pipeline that warploom's kernels can run on, and every collective's protocol, for `warploom verify` and CI."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product

from warploom.comm.protocols import Collective
from warploom.comm.protocols.world import KERNELS
from warploom.formats.registry import FORMATS
from warploom.gemm import candidates
from warploom.gemm.policies import operand_a
from warploom.gemm.policies.operand_b import DENSE, FourBit, Gathered, OperandB
from warploom.gemm.shapes import GROUPED, SMALL_M, SMALL_M_GATED, TUNABLE
from warploom.gemm.tiles import Variant, pipeline_of
from warploom.ops.attention.kernels import shapes as attention
from warploom.pipeline import Pipeline, Plan


def _variants(b: OperandB) -> Iterator[Variant]:
    """The layout of the result changes only how much is staged, and so at most the number of stages."""
    for parts, small in (1, SMALL_M), (2, SMALL_M_GATED):
        tiles = b.shapes(small) or (*TUNABLE, *GROUPED)
        for shape, out_bytes, many in product(dict.fromkeys(tiles + b.expert_shapes(small)), (2, 4), (False, True)):
            for a in filter(None, (operand_a.OperandA(), operand_a.for_norm(b, shape) if shape in tiles else None)):
                if candidates.columns_suit(variant := Variant(shape, a, b, parts, out_bytes, many)):
                    yield variant


def _tunable_variants() -> Iterator[Variant]:
    for variant in chain(_variants(DENSE), _variants(Gathered())):
        yield from (variant, candidates.with_stages(variant, candidates.FEWEST_STAGES))


def _packed_policies() -> Iterator[OperandB]:
    for format in FORMATS.values():
        if isinstance(format.policy, FourBit):  # the size of whose scales decides how many stages fit
            sizes = {dtype.itemsize: dtype for dtype in format.parts[1].dtypes}
            yield from (replace(format.policy, scales=dtype) for dtype in sizes.values())
        else:
            yield from filter(None, (format.policy, format.fast_policy))


def _gemm_variants() -> Iterator[Variant]:
    yield from _tunable_variants()
    for b in dict.fromkeys(_packed_policies()):
        yield from _variants(b)
    for a in operand_a.Im2col(), operand_a.Gathered(), operand_a.Direct():  # whose stages are the same in eight bits
        for shape, out_bytes, residual in product(a.convolution_shapes, (1, 2), (False, True)):
            yield Variant(shape, a, DENSE, 1, out_bytes, channels=True, staged_residual=residual)


def _structure(plan: Plan) -> object:
    """Plans that agree in this differ only in sizes and addresses, so one protocol stands for them all."""
    barriers = tuple(made._replace(offset=0) for made in plan._memory.barriers.values())
    uses = tuple((p.use.role.warps, p.use.kind, p.use.in_flight, len(p.use.buffers), p.phase) for p in plan._flow.uses)
    reuse = tuple(old.name for earlier in plan._memory.reuses.values() for old in earlier)
    return barriers, uses, reuse


def pipelines() -> list[Pipeline]:
    distinct: dict[object, Pipeline] = {}
    gemms = (pipeline_of(variant)[0] for variant in _gemm_variants())
    for plan in chain(gemms, map(attention.pipeline_of, attention.every_shape())):
        distinct.setdefault(_structure(plan), plan.pipeline)
    return list(distinct.values())


def collectives() -> list[Collective]:
    return [Collective(kernel) for kernel in KERNELS]
