"""An x that is never stored: each of its rows is the source rows under a filter's taps, side by side."""

import math
from enum import Enum
from typing import NamedTuple

from warploom.gemm.wgmma import LINE_BYTES
from warploom.runtime.arguments import Address, Long, Record, Traversal
from warploom.runtime.integers import ceil_div, round_up
from warploom.runtime.layout import VECTOR_BYTES, Layout

Pair = tuple[int, int]  # down, across


class Route(Enum):
    """How x reaches the tensor cores."""

    TMA = "tma"
    GATHERED = "gathered rows"  # gemm/gather.cuh
    DIRECT = "direct rows"  # gemm/direct.cuh


def piece_of(source: Layout) -> int:
    """The channels of one tap that are fetched together: a line of them, or half of one where that pads less."""
    half = LINE_BYTES // 2 // source.dtype.itemsize
    return half if ceil_div(source.shape[-1], half) % 2 else 2 * half


def tap_pitch(source: Layout) -> int:
    """How much of K a tap takes, in x and so in the weight."""
    return round_up(source.shape[-1], piece_of(source))


def divisor(value: int) -> Record:
    """For the division in gemm/schedule.cuh."""
    shift = 31 + (value - 1).bit_length()
    return Record("Divisor", multiplier=Long(ceil_div(1 << shift, value)), shift=shift, value=value)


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

    def route(self, source: Layout) -> Route:
        step, run = (count * source.dtype.itemsize for count in (source.strides[2], source.shape[3]))
        if self.folded and step == VECTOR_BYTES and run <= LINE_BYTES:
            return Route.DIRECT
        reach = max((size - 1) * dilation for size, dilation in zip(self.size, self.dilation, strict=True))
        return Route.TMA if self.traversal(source).allows(reach) else Route.GATHERED

    def fields(self, source: Layout) -> dict[str, object]:
        pairs = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "image": source.shape[1:3]}
        runs = {"COUNT": self.taps, "RUN_BYTES": source.shape[-1] * source.dtype.itemsize}
        return {
            **(runs if self.route(source) == Route.DIRECT else {}),
            "window_width": divisor(self.size[1]),
            "places": list(map(divisor, self.places)),
            **{name: list(pair) for name, pair in pairs.items()},
        }


class Neighbours(NamedTuple):
    """Lists the row of a source [rows, channels] under each tap. One that is out of range stands for zeros."""

    table: Layout  # int32 [taps, rows of x]

    @property
    def taps(self) -> int:
        return self.table.shape[0]

    def route(self, source: Layout) -> Route:
        return Route.GATHERED

    def fields(self, source: Layout) -> dict[str, object]:
        return {"table": Address.of(self.table), "pitch": Long(self.table.strides[0])}
