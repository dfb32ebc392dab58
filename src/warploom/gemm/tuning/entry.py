"""A problem and a tiling as the tuning file names them. The fields and their types are the stored format."""

from typing import Any, Literal, NamedTuple, get_args

import torch

from warploom.gemm import candidates
from warploom.gemm.norm import NormLayout
from warploom.gemm.policies.operand_b import Segment
from warploom.gemm.problem import Problem
from warploom.gemm.program import ACCUMULATOR, LEAVES, Program
from warploom.gemm.shapes import Shape
from warploom.gemm.tiles import Tiling, Variant
from warploom.runtime.arguments import TensorMap
from warploom.runtime.layout import Layout, row_pitch
from warploom.runtime.target import Target

OperandKind = Literal["scalar", "per_column", "per_row", "matrix"]


def _operand_kind(layout: Layout) -> OperandKind:
    return get_args(OperandKind)[2 * any(layout.strides[:-1]) + bool(layout.strides[-1])]


class Key(NamedTuple):
    """What decides which tiling is fastest. Problems that differ only in strides or in constants share a key."""

    m: int
    n: tuple[int, ...]  # the result's columns, for each segment
    k: int
    dtype: Literal["float16", "bfloat16"]
    out_dtype: Literal["float16", "bfloat16", "float32"]
    weight: Literal["rows", "transposed", "strided"]
    gated: bool
    bias: bool
    norm: Literal[None, "rms", "layer"]
    epilogue: tuple[str, ...]  # sorted, since the order in which they are traced is no promise
    operands: tuple[OperandKind, ...]
    aligned_x: bool
    aligned_out: bool

    @classmethod
    def of(cls, problem: Problem) -> "Key":
        dtypes: list[Any] = [str(layout.dtype).removeprefix("torch.") for layout in (problem.x, problem.out)]
        return cls(
            m=problem.x.rows,
            n=tuple(segment.width for segment in problem.segments),
            k=problem.depth,
            dtype=dtypes[0],
            out_dtype=dtypes[1],
            weight="transposed" if problem.b.transposed else "rows" if problem.b.by_tma else "strided",
            gated=problem.parts == 2,
            bias=any(problem.biases),
            norm=None if problem.norm is None else "layer" if problem.norm.centre else "rms",
            epilogue=tuple(sorted(name for name, *_ in problem.program.steps if name not in LEAVES)),
            operands=tuple(sorted(map(_operand_kind, problem.operands))),
            aligned_x=TensorMap.can_address(problem.x),
            aligned_out=problem.tma_stores,
        )

    def __str__(self) -> str:
        words = [
            f"{self.m}x{'+'.join(map(str, self.n))}x{self.k}",
            self.weight != "rows" and self.weight,
            self.norm and f"{self.norm}-norm",
            self.bias and "bias",
            self.gated and "gated",
            *self.epilogue,
        ]
        return " ".join(word for word in words if isinstance(word, str))

    def example(self) -> Problem:
        """A problem that admits every tiling that any problem with this key does. It is never run."""
        dtype, parts = getattr(torch, self.dtype), 1 + self.gated

        def matrix(rows: int, columns: int) -> Layout:
            return Layout(0, (rows, columns), (row_pitch(columns, dtype), 1), dtype)

        def segment(width: int) -> Segment:
            weight = matrix(self.k, width).transposed() if self.weight == "transposed" else matrix(width, self.k)
            weight = weight._replace(misalignment=dtype.itemsize * (self.weight == "strided"))
            bias = Layout.dense(0, (width,), dtype) if self.bias else None
            return Segment(0, width, ((weight,),) * parts, (bias,) * parts)

        out = Layout.dense(0, (self.m, sum(self.n)), getattr(torch, self.out_dtype))
        return Problem(
            x=matrix(self.m, self.k),
            norm=NormLayout(self.norm == "layer", None, None, 0) if self.norm else None,
            segments=tuple(map(segment, self.n)),
            depth=self.k,
            program=Program(((ACCUMULATOR, 0),), ()),
            operands=(out,) * len(self.operands),
            out=out,
        )


class Choice(NamedTuple):
    """The free choices in a tiling. The rest is derived again on use, so a file has no say in it."""

    rows: int
    columns: int
    groups: int  # warpgroups that share a tile
    teams: int  # ping-pong consumers
    slabs: int  # K blocks
    blocks_per_sm: int
    few_rows: bool  # small M
    stages: int
    fused_norm: bool
    cluster_rows: int
    cluster_columns: int
    splits: int

    @classmethod
    def of(cls, tiling: Tiling) -> "Choice":
        variant, shape = tiling.variant, tiling.variant.shape
        tile = shape.rows, shape.columns, shape.groups, shape.teams, shape.k_blocks, shape.blocks_per_sm, shape.small_m
        cluster = tiling.cluster_rows, tiling.cluster_columns, tiling.splits
        return cls(*tile, candidates.stages_of(variant), variant.a.fused_norm, *cluster)

    def __str__(self) -> str:
        words = [
            f"{self.rows}x{self.columns}",
            self.few_rows and "small-M",
            self.fused_norm and "fused-norm",
            self.groups > 1 and f"groups={self.groups}",
            self.teams > 1 and f"teams={self.teams}",
            self.blocks_per_sm > 1 and not self.few_rows and f"blocks_per_sm={self.blocks_per_sm}",
            f"stages={self.stages}",
            self.cluster_rows * self.cluster_columns > 1 and f"cluster={self.cluster_rows}x{self.cluster_columns}",
            self.splits > 1 and f"splits={self.splits}",
        ]
        return " ".join(word for word in words if isinstance(word, str))

    def variant(self, problem: Problem) -> Variant | None:
        """None unless it is a candidate for such a problem, with some number of rows."""
        shape = Shape(self.rows, self.columns, self.groups, self.teams, self.slabs, self.blocks_per_sm, self.few_rows)
        for variant in candidates.tunable_variants(problem):
            if variant.shape == shape and variant.a.fused_norm == self.fused_norm:
                return candidates.with_stages(variant, self.stages) if self.stages >= candidates.FEWEST_STAGES else None
        return None

    def tiling(self, problem: Problem, target: Target) -> Tiling | None:
        """Picked from the candidates and never built from these numbers, so that no file can make a kernel hang."""
        variant, cluster = self.variant(problem), (self.cluster_rows, self.cluster_columns, self.splits)
        offered = candidates.tilings_of(problem, [variant] if variant else [], target)
        return next((t for t in offered if (t.cluster_rows, t.cluster_columns, t.splits) == cluster), None)
