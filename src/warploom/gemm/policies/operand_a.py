"""How x reaches the tensor cores."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from warploom.gemm import shapes
from warploom.gemm.im2col import Neighbours, Window, piece_of
from warploom.gemm.norm import NormLayout
from warploom.gemm.policies.operand_b import Fields, OperandB
from warploom.gemm.shapes import Shape
from warploom.gemm.wgmma import LINE_BYTES, SLAB
from warploom.pipeline import Buffer, Role
from warploom.pipeline.declare import Use
from warploom.runtime.arguments import TensorMap, divisor
from warploom.runtime.integers import round_up
from warploom.runtime.layout import VECTOR, VECTOR_BYTES, Layout


@dataclass(frozen=True)
class OperandA:
    """A matrix that TMA can address. Subclasses say how they differ."""

    name: ClassVar = "DenseA"  # in C++
    by_tma: ClassVar = True
    gathered: ClassVar = False  # by the producer's whole warpgroup
    in_registers: ClassVar = False
    fused_norm: ClassVar = False
    resident: ClassVar = False  # for all of a block's tiles
    convolution_shapes: ClassVar[tuple[Shape, ...]] = shapes.CONVOLUTION

    def holds(self, x: Layout, norm: NormLayout | None, shape: Shape) -> bool:
        return True

    def buffers(self, shape: Shape) -> list[Buffer]:
        """Those that the mainloop reads."""
        return [Buffer("ATile", shape.k_blocks * shape.rows * LINE_BYTES)]

    def prologue(self, consumer: Role, buffers: list[Buffer], b: OperandB) -> list[Use]:
        return []

    def row_sums(self, shape: Shape) -> list[Buffer]:
        """The consumers' own, each of which goes through split-K as one more block of accumulators."""
        return []

    def options(self, x: Layout) -> Fields:
        """The C++ type's arguments, after the Config."""
        return {}

    def fields(self, x: Layout, norm: NormLayout | None) -> Fields:
        """Its arguments, beside x itself, the taps and the norm."""
        return {}


class Scaled(OperandA):
    name = "ScaledA"


class Batched(OperandA):
    name = "BatchedA"


class Im2col(OperandA):
    name = "Im2colA"

    def options(self, x: Layout) -> Fields:
        return {"PIECE_BYTES": piece_of(x) * x.dtype.itemsize}


class Gathered(Im2col):
    name, by_tma, gathered, convolution_shapes = "GatheredA", False, True, shapes.GATHERED_CONVOLUTION


class Direct(Im2col):
    name, by_tma, in_registers, convolution_shapes = "DirectA", False, True, shapes.STEM

    def buffers(self, shape: Shape) -> list[Buffer]:
        return []


class FusedNorm(OperandA):
    fused_norm = True

    def fuses(self, x: Layout, norm: NormLayout) -> bool:
        return x.shape[-1] > 0 and all(layout.whole_vectors(VECTOR) for layout in (x, *norm.parameters))


class ResidentNorm(FusedNorm):
    name, by_tma, resident = "ResidentNormA", False, True
    ROWS = 16  # at most
    BYTES, MOMENTS_BYTES = 48 * 1024, ROWS * 8  # for x and the parameters, and at their end for the rows' moments

    def holds(self, x: Layout, norm: NormLayout | None, shape: Shape) -> bool:
        """wgmma reads a whole tile's rows of the last vector."""
        parameters = sum(layout.nbytes for layout in norm.parameters) if norm else 0
        x_bytes = (x.rows | 1) * round_up(x.shape[-1], shape.k_blocks * SLAB) * x.dtype.itemsize
        return x_bytes + max(parameters, shape.rows * VECTOR_BYTES) <= self.BYTES - self.MOMENTS_BYTES

    def buffers(self, shape: Shape) -> list[Buffer]:
        return [Buffer("ATile", self.BYTES)]

    def prologue(self, consumer: Role, buffers: list[Buffer], b: OperandB) -> list[Use]:
        """A warp for each row, or fewer where the consumers need the registers."""
        helpers = Role("NormWarps", consumer.warps if b.dequantises else self.ROWS - consumer.warps)
        return [consumer.writes(*buffers), helpers.writes(*buffers)]

    def fields(self, x: Layout, norm: NormLayout | None) -> Fields:
        return {"row_count": divisor(x.rows), "row_vectors": divisor(max(1, x.shape[-1] // VECTOR))}


class StreamedNorm(FusedNorm):
    name = "StreamedNormA"

    def fuses(self, x: Layout, norm: NormLayout) -> bool:
        bf16 = all(layout.dtype == torch.bfloat16 for layout in (x, *norm.parameters))
        return bf16 and not norm.centre and TensorMap.can_address(x) and super().fuses(x, norm)

    def buffers(self, shape: Shape) -> list[Buffer]:
        return [*super().buffers(shape), Buffer("Gains", shape.k_blocks * LINE_BYTES)]

    def row_sums(self, shape: Shape) -> list[Buffer]:
        return [Buffer("Squares", shape.rows * torch.float32.itemsize)]

    def fields(self, x: Layout, norm: NormLayout | None) -> Fields:
        return {"gain_map": norm and norm.weight and TensorMap(norm.weight, 1, SLAB)}


def for_taps(x: Layout, taps: Window | Neighbours) -> OperandA:
    if isinstance(taps, Neighbours):
        return Gathered()
    return Direct() if taps.is_stem(x) else Im2col() if taps.suits_tma(x) else Gathered()


def for_norm(b: OperandB, shape: Shape) -> FusedNorm | None:
    """The policy that may fuse a norm into such a GEMM. Otherwise that is a kernel of its own."""
    if not (b.fuses_norm and shape.small_m):
        return None
    if shape.rows <= ResidentNorm.ROWS:
        return ResidentNorm()
    # Consumers that also dequantise would take longer than the norm's own kernel.
    return StreamedNorm() if shape.rows == shapes.TALLER_ROWS and b.by_tma and not b.dequantises else None
