"""Implicit GEMM's A, which is never stored: each of its rows is the source rows under a filter's taps, side by side."""

import math
from typing import NamedTuple

from warploom.gemm.wgmma import LINE_BYTES
from warploom.runtime.arguments import Address, Long, Record, Traversal, divisor
from warploom.runtime.integers import ceil_div, round_up
from warploom.runtime.layout import VECTOR_BYTES, Layout

Pair = tuple[int, int]  # down, across


def piece_of(source: Layout) -> int:
    """The channels of one tap that are fetched together: a line of them, or half of one where that pads less."""
    half = LINE_BYTES // 2 // source.dtype.itemsize
    return half if ceil_div(source.shape[-1], half) % 2 else 2 * half


def tap_pitch(source: Layout) -> int:
    """How much of K a tap takes, in A and so in B."""
    return round_up(source.shape[-1], piece_of(source))


def _record(taps: int, source: Layout, **fields: object) -> Record:
    """For gemm/im2col.cuh."""
    pieces = divisor(tap_pitch(source) // piece_of(source))
    return Record("Taps", count=taps, channels=source.shape[-1], pieces=pieces, sources=source.rows, **fields)


class Window(NamedTuple):
    """Slides over a source [images, height, width, channels]."""

    size: Pair
    stride: Pair
    padding: Pair  # above and to the left
    dilation: Pair
    places: Pair  # that it takes in each image
    folded: bool = False  # each of the source's pixels is the run of an image's pixels under a line of the filter

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    def traversal(self, source: Layout) -> Traversal:
        axes = zip(self.places, self.stride, self.padding, source.shape[1:3], strict=True)
        upper = tuple((places - 1) * stride - padding - (extent - 1) for places, stride, padding, extent in axes)
        return Traversal(tuple(-padding for padding in self.padding), upper, self.stride)

    def is_stem(self, source: Layout) -> bool:
        step, run = (count * source.dtype.itemsize for count in (source.strides[2], source.shape[3]))
        return self.folded and step == VECTOR_BYTES and run <= LINE_BYTES

    def suits_tma(self, source: Layout) -> bool:
        reach = max((size - 1) * dilation for size, dilation in zip(self.size, self.dilation, strict=True))
        return self.traversal(source).allows(reach)

    def record(self, source: Layout) -> Record:
        pairs = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "image": source.shape[1:3]}
        runs = {"COUNT": self.taps, "RUN_BYTES": source.shape[-1] * source.dtype.itemsize}
        return _record(
            self.taps,
            source,
            **(runs if self.is_stem(source) else {}),
            table=None,
            window_width=divisor(self.size[1]),
            places=list(map(divisor, self.places)),
            **{name: list(pair) for name, pair in pairs.items()},
        )


class Neighbours(NamedTuple):
    """Lists the row of a source [rows, channels] under each tap. One that is out of range stands for zeros."""

    table: Layout  # int32 [taps, rows of A]

    def record(self, source: Layout) -> Record:
        return _record(self.table.shape[0], source, table=Address.of(self.table), pitch=Long(self.table.strides[0]))
