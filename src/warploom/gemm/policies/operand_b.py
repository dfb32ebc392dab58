"""How the GEMM reads a weight. A format names one of these, and nothing else knows which there are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch

from warploom.gemm import shapes
from warploom.gemm.shapes import Shape
from warploom.gemm.wgmma import LINE_BYTES, MMA_ROWS, SLAB, WARP_ROWS, mma_source
from warploom.pipeline import Buffer
from warploom.runtime.arguments import Address, Long, TensorMap, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout

SCALE_BLOCK = 128
SPARSE_TILE = 128, 64  # rows and columns of the tiles that a block-sparse weight keeps
LONGEST_EXACT = 2**31 // (128 * 128) - 1  # K, beyond which INT8's sums could wrap
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}  # what a row's amax is scaled to
Fields = dict[str, Any]


class Segment(NamedTuple):
    """A run of output columns that comes from one block of weight rows, or from two parts when gated."""

    column: int
    width: int
    parts: tuple[tuple[Layout, ...], ...]  # each one's values, and then any scales, metadata or indices
    biases: tuple[Layout | None, ...]

    @property
    def weights(self) -> list[Layout]:
        return [part[0] for part in self.parts]


def box_heights(height: int, rows: int) -> tuple[int, int]:
    """Of whole boxes of so many rows, and of a last one that is lower."""
    return rows * (height >= rows), height % rows


@dataclass(frozen=True)
class OperandB:
    """B as the tensor cores take it, in rows that TMA can address. Subclasses say how they differ."""

    name: ClassVar = "DenseB"  # in C++
    activations: ClassVar[torch.dtype | None] = None  # what A is quantised to
    compression: ClassVar = 1  # K blocks of A that one line of B spans
    schedule: ClassVar = "Persistent"  # in C++, and a key of shapes.CLUSTERS
    by_tma: ClassVar = True
    multicasts: ClassVar = True  # whether blocks can share its tiles
    transposed: ClassVar = False
    dequantises: ClassVar = False  # in the consumers' registers, which leaves them no time for other work
    fuses_norm: ClassVar = True
    spare_registers: ClassVar = True  # for the epilogue's inputs
    tunable: ClassVar = False  # the tuning file has words for it
    mma_time: ClassVar = 1.0  # beside a dense K block's

    promote: bool = False  # each K block's sums are added up in fp32

    def specialise(self, segments: Sequence[Segment], depth: int) -> "OperandB":
        """The policy for parts that lie so."""
        return self

    def shapes(self, small: Shape) -> tuple[Shape, ...]:
        """Its tiles, given the usual one for small M, or none to leave the choice to the planner."""
        return ()

    def expert_shapes(self, small: Shape) -> tuple[Shape, ...]:
        """The same, for a grouped GEMM."""
        return self.shapes(small)

    def suits(self, columns: int) -> bool:
        """Whether a part of a tile may be so wide."""
        return True

    def density(self, segments: Sequence[Segment], depth: int) -> float:
        """The share of its K tiles that a tile takes, on average."""
        return 1

    def buffers(self, shape: Shape) -> list[Buffer]:
        """What a stage holds of it."""
        return [Buffer("BTile", shape.columns * shape.k_blocks * LINE_BYTES // self.compression)]

    def maps(self, part: tuple[Layout, ...], shape: Shape, columns: int, sharers: int) -> list[TensorMap]:
        """For tiles of so many columns, of which each sharer loads its share. See Edge in gemm/common.cuh."""
        weight, stacked = part[0], len(part[0].shape) == 3
        line = min(LINE_BYTES, shape.k_blocks * LINE_BYTES // self.compression) // weight.dtype.itemsize
        heights = box_heights(weight.shape[-2] if stacked else weight.rows, columns // sharers)
        return [TensorMap(weight, height, line, (1,) * stacked) for height in heights]

    def options(self, segments: Sequence[Segment], shape: Shape) -> Fields:
        """The C++ type's arguments, after the Config."""
        return {}

    def mma_sources(self, dtype: torch.dtype, columns: int, swap_ab: bool, a_in_registers: bool) -> list[str]:
        left = None if self.dequantises or a_in_registers else self.transposed and swap_ab
        return [mma_source(dtype, columns, left, self.transposed and not swap_ab, "wgmma")]

    def segment_fields(self, segment: Segment) -> Fields:
        """Its arguments for each segment."""
        return {}

    def fields(self, values: Layout, *others: Layout) -> Fields:
        """Its arguments for the whole GEMM, from the first part of the first segment."""
        return {}


def _addressable(weight: Layout) -> bool:
    return TensorMap.can_address_axes(weight) if len(weight.shape) == 3 else TensorMap.can_address(weight)


class Dense(OperandB):
    """In 16 bits, with any strides."""

    tunable = True

    def specialise(self, segments: Sequence[Segment], depth: int) -> OperandB:
        weights = [weight for segment in segments for weight in segment.weights]
        if all(weight.strides[-1] != 1 and _addressable(weight.transposed()) for weight in weights):
            return Transposed()
        return self if all(map(_addressable, weights)) else Gathered()


DENSE = Dense()


class Transposed(Dense):
    """Stored [K, N]."""

    transposed = True

    def suits(self, columns: int) -> bool:
        return columns % SLAB == 0

    def options(self, segments: Sequence[Segment], shape: Shape) -> Fields:
        return {"TRANSPOSED": True}

    def maps(self, part: tuple[Layout, ...], shape: Shape, columns: int, sharers: int) -> list[TensorMap]:
        return [TensorMap(part[0].transposed(), SLAB // sharers, SLAB, (1,) * (len(part[0].shape) == 3))]


class Gathered(Dense):
    """With an address or strides that TMA cannot take."""

    name, by_tma = "GatheredB", False

    def shapes(self, small: Shape) -> tuple[Shape, ...]:
        return small._replace(blocks_per_sm=1), *shapes.GATHERED

    def segment_fields(self, segment: Segment) -> Fields:
        matrices = (each._replace(shape=each.shape[-2:], strides=each.strides[-2:]) for each in segment.weights)
        return {"weights": [view("WeightView", matrix, general=True) for matrix in matrices]}

    def fields(self, values: Layout, *others: Layout) -> Fields:
        return {"expert_stride": Long(values.strides[0]) if len(values.shape) == 3 else None}


class Packed(OperandB):
    """Quantised or sparse."""

    spare_registers = False

    def shapes(self, small: Shape) -> tuple[Shape, ...]:
        return small, small._replace(rows=shapes.TALLER_ROWS), *(shapes.PROMOTED if self.promote else shapes.TILED)


class Dequantising(Packed):
    """Weight-only, by a 16-bit A. See dequantised_b.cuh."""

    dequantises = True

    def shapes(self, small: Shape) -> tuple[Shape, ...]:
        """A small-M stage holds as many bytes as of a dense weight, if that leaves room for as many stages of x."""
        deepest = small.k_blocks * self.compression
        few = (small._replace(rows=rows, k_blocks=min(deepest, most)) for rows, most in shapes.DEQUANTISED_SMALL_M)
        return *few, *shapes.DEQUANTISED

    def expert_shapes(self, small: Shape) -> tuple[Shape, ...]:
        """A third block to an SM spares one token's experts a second wave. They have too many tiles for narrow ones."""
        tiles = [shape for shape in self.shapes(small) if shape.small_m or shape.columns > MMA_ROWS]
        return tiles[0]._replace(blocks_per_sm=3), *tiles


class Scaled(Packed):
    """Eight bits and fp32 scales."""

    def segment_fields(self, segment: Segment) -> Fields:
        return {"scales": [Address.of(scales) for _, scales in segment.parts]}

    def fields(self, values: Layout, *others: Layout) -> Fields:
        return {"expert_scales": Long(others[0].strides[0]) if len(values.shape) == 3 else None}


class Dequantised(Scaled, Dequantising):
    """INT8 or FP8 with a scale for each row, by a 16-bit A."""

    name, compression = "EightBitB", 2

    def options(self, segments: Sequence[Segment], shape: Shape) -> Fields:
        return {"Value": segments[0].weights[0].dtype}


@dataclass(frozen=True)
class FourBit(Dequantising):
    """In strips of a warp's rows, with a scale for each group of a row's columns. See four_bit_b.cuh."""

    compression, multicasts = 4, False
    UNIT_WORDS, BOX_UNITS = 64, 4  # a strip's K block in TMA's widest elements, and how many a box can span

    group: int = 32
    zeros: bool = False
    scales: torch.dtype = torch.uint8

    def specialise(self, segments: Sequence[Segment], depth: int) -> OperandB:
        return replace(self, scales=segments[0].parts[0][1].dtype)

    def _groups(self, shape: Shape) -> int:
        """In a stage. Fewer than two would leave a box of zero points unaligned."""
        return max(2, shape.k_blocks * SLAB // self.group)

    def buffers(self, shape: Shape) -> list[Buffer]:
        groups = shape.columns * self._groups(shape) * (self.scales.itemsize + self.zeros)
        return [Buffer("BTile", super().buffers(shape)[0].nbytes + groups)]

    def maps(self, part: tuple[Layout, ...], shape: Shape, columns: int, sharers: int) -> list[TensorMap]:
        data, *others = part
        boxes = [(data.view(torch.int64), min(shape.k_blocks, self.BOX_UNITS) * self.UNIT_WORDS)]
        boxes += [(other, self._groups(shape) * WARP_ROWS) for other in others]
        outer = (1,) * (len(data.shape) == 3)
        return [TensorMap(each, columns // WARP_ROWS, width, outer, swizzled=False) for each, width in boxes]

    def options(self, segments: Sequence[Segment], shape: Shape) -> Fields:
        return {"GROUP": self.group, "Scale": self.scales, "ZEROS": self.zeros}


class Int4(FourBit):
    name = "Int4B"


class Mxfp4(FourBit):
    name = "Mxfp4B"


class Fp8(Scaled):
    """With a scale for each row, as A has."""

    name, activations, fuses_norm = "ScaledB", torch.float8_e4m3fn, False

    def options(self, segments: Sequence[Segment], shape: Shape) -> Fields:
        aligned = all(scales.whole_vectors(2) for segment in segments for _, scales in segment.parts)
        return {"PAIRS": aligned and not shape.swap_ab}


class Int8(Fp8):
    """The same, with integer sums."""

    activations = torch.int8

    def specialise(self, segments: Sequence[Segment], depth: int) -> OperandB:
        return Int8(promote=depth > LONGEST_EXACT)


@dataclass(frozen=True)
class BlockScaledFp8(Scaled):
    """With a scale for each square of SCALE_BLOCK."""

    name, activations, fuses_norm = "BlockScaledB", torch.float8_e4m3fn, False
    promote: bool = True

    def suits(self, columns: int) -> bool:
        return SCALE_BLOCK % columns == 0

    def fields(self, values: Layout, *others: Layout) -> Fields:
        return super().fields(values, *others) | {"scale_pitch": others[0].shape[-1]}


class UnscaledInt8(OperandB):
    """A convolution's, whose epilogue has the scales."""

    activations = torch.int8


class TwoFour(Packed):
    name, compression, mma_time = "TwoFourB", 2, 0.8
    METADATA_BYTES = 16  # for a line of values

    def shapes(self, small: Shape) -> tuple[Shape, ...]:
        """A small-M stage holds as many bytes as of a dense weight. Only wgmma's 64-row side can be sparse."""
        small = small._replace(k_blocks=small.k_blocks * self.compression)
        return small, small._replace(rows=shapes.TALLER_ROWS), *shapes.TWO_FOUR

    def buffers(self, shape: Shape) -> list[Buffer]:
        (values,) = super().buffers(shape)
        return [values, Buffer("Metadata", values.nbytes // LINE_BYTES * self.METADATA_BYTES)]

    def mma_sources(self, dtype: torch.dtype, columns: int, swap_ab: bool, a_in_registers: bool) -> list[str]:
        names = "wgmma_lower", "wgmma_upper"
        return [mma_source(dtype, columns, False, False, name, half) for half, name in enumerate(names)]

    def segment_fields(self, segment: Segment) -> Fields:
        metadata = [each for _, each in segment.parts]
        return {
            "metadata": [Address.of(each)._replace(dtype=torch.uint8) for each in metadata],
            "metadata_pitch": [Long(each.strides[0] * each.dtype.itemsize // self.METADATA_BYTES) for each in metadata],
        }

    def fields(self, values: Layout, *others: Layout) -> Fields:
        return {"last_line": others[0].shape[0] - 1}


class BlockSparse(Packed):
    name, schedule, fuses_norm, spare_registers = "BlockSparseB", "BlockSparse", False, True

    def shapes(self, small: Shape) -> tuple[Shape, ...]:
        small = shapes.SMALL_M_GATED  # as wide as a stored tile
        return small, small._replace(rows=shapes.TALLER_ROWS), *shapes.BLOCK_SPARSE

    def density(self, segments: Sequence[Segment], depth: int) -> float:
        every = sum(ceil_div(segment.width, SPARSE_TILE[0]) for segment in segments) * ceil_div(depth, SPARSE_TILE[1])
        return sum(math.prod(segment.weights[0].shape) for segment in segments) / math.prod(SPARSE_TILE) / every

    def segment_fields(self, segment: Segment) -> Fields:
        ((_, runs, depths),) = segment.parts
        return {"runs": Address.of(runs), "depths": Address.of(depths)}
