"""A fused GEMM as the planner sees it: layouts and options, and no tensors."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

from warploom.gemm.im2col import Neighbours, Window
from warploom.gemm.norm import NormLayout
from warploom.gemm.policies import operand_a
from warploom.gemm.policies.operand_b import DENSE, OperandB, Segment
from warploom.gemm.program import Program
from warploom.runtime.arguments import TensorMap
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR_BYTES, Layout

EPS, RESIDUAL_SCALE, OUT_SCALE = range(3)  # the numbers of a problem with Channels
ROUTER_SPREAD = 0.1  # the deviation that a router adds to an expert's rows, as a share of them


class Channels(NamedTuple):
    """Vectors along the result's columns, for (sums * scale + bias - mean) * rsqrt(var + eps) * gain + shift."""

    scale: Layout | None = None
    bias: Layout | None = None
    mean: Layout | None = None
    var: Layout | None = None
    gain: Layout | None = None
    shift: Layout | None = None


@dataclass(frozen=True)
class Problem:
    x: Layout
    segments: tuple[Segment, ...]
    depth: int  # K. A packed copy of x may be wider.
    program: Program  # from the sums, with their biases, to the result; its numbers are the call's first
    out: Layout
    operands: tuple[Layout, ...] = ()  # the program's, expanded to the result's shape
    policy: OperandB = DENSE  # that the weight's format names
    norm: NormLayout | None = None
    constant_weight: bool = False
    x_scales: Layout | None = None  # once x has been quantised
    row_tiles: Layout | None = None  # the table of a grouped GEMM: see policies/grouped.cuh
    batched: bool = False  # grouped, with x and the result [groups, rows, columns] in place of that table
    taps: Window | Neighbours | None = None  # with these, x is only the source of the rows
    channels: Channels | None = None  # a convolution's, applied ahead of the program
    residual: Layout | None = None  # added between the two; laid out as TMA would need, and as wide as the result

    @cached_property
    def a(self) -> operand_a.OperandA:
        """Short of a fused norm."""
        if self.batched:
            return operand_a.Batched()
        if self.taps:
            return operand_a.for_taps(self.x, self.taps)
        return operand_a.Scaled() if self.b.activations and not self.channels else operand_a.OperandA()

    @cached_property
    def b(self) -> OperandB:
        return self.policy.specialise(self.segments, self.depth)

    @property
    def schedule(self) -> str:
        return "Batched" if self.batched else "Grouped" if self.grouped else self.b.schedule

    @property
    def rows(self) -> int:
        return self.out.rows if self.taps else self.x.rows

    @property
    def parts(self) -> int:
        return len(self.segments[0].parts)

    @cached_property
    def weights(self) -> list[Layout]:
        return [weight for segment in self.segments for weight in segment.weights]

    @property
    def biases(self) -> list[Layout | None]:
        return [bias for segment in self.segments for bias in segment.biases]

    @property
    def grouped(self) -> bool:
        """Whether the weight is a stack of experts, each of which has a run of x's rows."""
        return len(self.weights[0].shape) == 3

    @property
    def routed(self) -> bool:
        """Whether only a table on the device says which rows each expert has."""
        return self.grouped and not self.batched

    @property
    def experts(self) -> int:
        return self.weights[0].shape[0] if self.grouped else 1

    @property
    def busy_experts(self) -> int:
        """How many have any rows, if those fall at random."""
        if self.batched:
            return self.experts
        return max(1, round(self.experts * (1 - (1 - 1 / self.experts) ** self.x.rows)))

    @property
    def weight_bytes(self) -> float:
        """That a call reads."""
        return sum(weight.nbytes for weight in self.weights) * self.busy_experts / self.experts

    @property
    def has_inputs(self) -> bool:
        """Whether the epilogue reads a bias or an operand."""
        return bool(self.operands) or any(self.biases)

    @property
    def outs(self) -> list[Layout]:
        return [self.out.narrow(-1, segment.column, segment.width) for segment in self.segments]

    @cached_property
    def tma_stores(self) -> bool:
        """Whether TMA can write every segment. Each must end on a whole vector, so that none spills into the next."""
        whole = VECTOR_BYTES // self.out.dtype.itemsize
        return all(TensorMap.can_address(out) and out.whole_vectors(whole) for out in self.outs)

    @cached_property
    def copies_x(self) -> bool:
        """Whether, short of a fused norm, a first kernel must normalise, quantise or pack x."""
        if self.channels or self.batched:
            return False
        return bool(self.norm) or bool(self.b.activations and not self.x_scales) or not TensorMap.can_address(self.x)

    def likely_row_tiles(self, tile_rows: int) -> int:
        """Experts' rows are taken to spread by chance, and by ROUTER_SPREAD more."""
        rows, busy = self.rows, self.busy_experts
        if self.experts == 1 or self.batched:
            return busy * ceil_div(rows // busy, tile_rows)
        each = NormalDist(rows / busy, math.sqrt(rows / busy) + ROUTER_SPREAD * rows / busy)
        if each.stdev > tile_rows:  # the last tile is then half empty, on average
            return round(rows / tile_rows + busy / 2)
        edges = range(tile_rows, 2 * rows // busy + tile_rows, tile_rows)
        return round(busy * (1 + sum(1 - each.cdf(edge) for edge in edges)))


def most_row_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """However the rows fall to the experts."""
    busy = min(rows, experts)
    return busy + (rows - busy) // tile_rows
