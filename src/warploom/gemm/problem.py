"""A fused product as the planner sees it: layouts and options, and no tensors."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from warploom.gemm.im2col import Neighbours, Route, Window
from warploom.gemm.program import Program
from warploom.runtime.arguments import Number, Record, TensorMap, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR_BYTES, Layout

VECTOR = 8  # 16-bit elements that a thread moves at once
SCALE_BLOCK = 128
SPARSE_TILE = 128, 64  # rows and columns of the tiles that a block-sparse weight keeps
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}  # what a row's peak is scaled to
_ACTIVATIONS = {"w8a8": torch.int8, "fp8": torch.float8_e4m3fn, "bytes": torch.int8}
EPS, RESIDUAL_SCALE, OUT_SCALE = range(3)  # the numbers of a problem with Channels


class Form(NamedTuple):
    """How a weight is stored. ops/weights has each layout."""

    kind: str = "dense"  # or "w8a16", "w8a8", "fp8", "2:4", "blocks", or "bytes" that have no scales of their own
    block_scales: bool = False  # a scale for each square of SCALE_BLOCK, rather than for each row
    promote: bool = True  # FP8's partial sums are added up in fp32

    @property
    def activations(self) -> torch.dtype | None:
        """What x is quantised to, if it is."""
        return _ACTIVATIONS.get(self.kind)

    @property
    def quantised(self) -> bool:
        return self.kind in ("w8a16", "w8a8", "fp8")

    @property
    def halved(self) -> bool:
        """Whether the weight takes half of x's bytes for the same K. Such a weight must be on wgmma's 64-row side."""
        return self.kind in ("w8a16", "2:4")


DENSE = Form()


class NormLayout(NamedTuple):
    centre: bool  # LayerNorm subtracts the mean; RMSNorm does not
    weight: Layout | None
    bias: Layout | None
    first_number: int  # the slot of eps, which offset follows

    @classmethod
    def of(
        cls, centre: bool, weight: torch.Tensor | None, bias: torch.Tensor | None, *, first_slot: int, first_number: int
    ) -> "NormLayout":
        layouts = [None if t is None else Layout.of(t, slot) for slot, t in enumerate((weight, bias), first_slot)]
        return cls(centre, layouts[0], layouts[1], first_number)

    @property
    def parameters(self) -> list[Layout]:
        return [layout for layout in (self.weight, self.bias) if layout]

    def record(self, prefix: str = "") -> Record:
        """For include/norm.cuh. The prefix tells the types of several norms apart."""
        return Record(
            f"{prefix}NormArguments",
            CENTRE=self.centre,
            HAS_WEIGHT=bool(self.weight),
            HAS_BIAS=bool(self.bias),
            weight=self.weight and view(f"{prefix}NormWeight", self.weight, vector=VECTOR),
            bias=self.bias and view(f"{prefix}NormBias", self.bias, vector=VECTOR),
            eps=Number(self.first_number),
            offset=Number(self.first_number + 1),
        )


class Channels(NamedTuple):
    """Vectors along the result's columns, for (sums * scale + bias - mean) * rsqrt(var + eps) * gain + shift."""

    scale: Layout | None = None
    bias: Layout | None = None
    mean: Layout | None = None
    var: Layout | None = None
    gain: Layout | None = None
    shift: Layout | None = None


class Segment(NamedTuple):
    """A run of output columns that comes from one block of weight rows, or from two parts when gated."""

    column: int
    weights: tuple[Layout, ...]
    biases: tuple[Layout | None, ...]
    sides: tuple[tuple[Layout, ...], ...] = ()  # what each part has beside its values: scales, places or tables
    rows: int | None = None  # of a weight whose stored values do not show it

    @property
    def width(self) -> int:
        return self.rows or self.weights[0].shape[-2]


@dataclass(frozen=True)
class Problem:
    x: Layout
    norm: NormLayout | None
    segments: tuple[Segment, ...]
    program: Program  # from the products, with their biases, to the result; its numbers are the call's first
    operands: tuple[Layout, ...]  # expanded to the result's shape
    out: Layout
    constant_weight: bool = False
    form: Form = DENSE
    sparse_depth: int = 0  # K, which a sparse weight's stored values do not show
    x_scales: Layout | None = None  # once x has been quantised
    row_tiles: Layout | None = None  # the table of a grouped product: see grouped.py
    taps: Window | Neighbours | None = None  # with these, x is only the source of the rows
    channels: Channels | None = None  # a convolution's, applied ahead of the program
    residual: Layout | None = None  # added between the two; laid out as TMA would need, and as wide as the result

    @property
    def rows(self) -> int:
        return self.out.rows if self.taps else self.x.rows

    @property
    def route(self) -> Route:
        return self.taps.route(self.x) if self.taps else Route.TMA

    @property
    def depth(self) -> int:
        """K. A packed copy of x may be wider."""
        return self.sparse_depth or self.segments[0].weights[0].shape[-1]

    @property
    def grouped(self) -> bool:
        """Whether the weight is a stack of experts, each of which has a run of x's rows."""
        return len(self.segments[0].weights[0].shape) == 3

    @property
    def experts(self) -> int:
        return self.segments[0].weights[0].shape[0] if self.grouped else 1

    @property
    def busy_experts(self) -> int:
        """How many have any rows, if those fall at random."""
        return max(1, round(self.experts * (1 - (1 - 1 / self.experts) ** self.x.rows)))

    @property
    def weight_bytes(self) -> float:
        """That a call reads."""
        return sum(weight.nbytes for weight in self.weights) * self.busy_experts / self.experts

    @property
    def density(self) -> float:
        """The share of its steps that a tile takes, on average."""
        if self.form.kind != "blocks":
            return 1
        every = self.tiles_across(SPARSE_TILE[0]) * ceil_div(self.depth, SPARSE_TILE[1])
        return sum(math.prod(weight.shape) for weight in self.weights) / math.prod(SPARSE_TILE) / every

    def _addressable(self, weight: Layout) -> bool:
        return TensorMap.can_address_axes(weight) if self.grouped else TensorMap.can_address(weight)

    @cached_property
    def gather(self) -> bool:
        """Whether the weight has to be read without TMA."""
        return not self.transposed and not all(map(self._addressable, self.weights))

    @cached_property
    def transposed(self) -> bool:
        """Whether TMA reads the weight as it is stored [K, N]."""
        return all(weight.strides[-1] != 1 and self._addressable(weight.transposed()) for weight in self.weights)

    @property
    def parts(self) -> int:
        return len(self.segments[0].weights)

    @property
    def weights(self) -> list[Layout]:
        return [weight for segment in self.segments for weight in segment.weights]

    @property
    def biases(self) -> list[Layout | None]:
        return [bias for segment in self.segments for bias in segment.biases]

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
        if self.channels is not None:
            return False
        return bool(self.norm) or bool(self.form.activations and not self.x_scales) or not TensorMap.can_address(self.x)

    def tiles_across(self, tile_columns: int) -> int:
        return sum(ceil_div(segment.width, tile_columns) for segment in self.segments)
