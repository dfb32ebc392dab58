"""A convolution as an implicit GEMM: pixels are its rows, filters its columns, and taps times channels its K."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from warploom.gemm import candidates, cost
from warploom.gemm.build import build
from warploom.gemm.im2col import Neighbours, Pair, Window, tap_pitch
from warploom.gemm.policies.operand_b import DENSE, Segment, UnscaledInt8
from warploom.gemm.problem import OUT_SCALE, RESIDUAL_SCALE, Channels, Problem
from warploom.gemm.program import ACCUMULATOR, NUMBER, OPERAND, Program
from warploom.gemm.tiles import Tiling
from warploom.gemm.tracer import Trace
from warploom.gemm.wgmma import LINE_BYTES
from warploom.runtime.arguments import Address, Record, TensorMap, view
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.integers import ceil_div, round_up
from warploom.runtime.layout import VECTOR_BYTES, Layout, row_pitch
from warploom.runtime.plan import Constants, Launch, Plan, Scratch, assemble
from warploom.runtime.target import Target

THREADS = 256  # of the kernel that packs an image or a filter in the layout that the GEMM reads
BATCH = 4  # pixels in flight a thread
MOST_PIXEL_THREADS = 16  # so that the lanes of a warp fill whole sectors both as they read and as they write


def _channels_last(layout: Layout) -> Layout:
    shape, strides = ((each[0], *each[2:], each[1]) for each in (layout.shape, layout.strides))
    return layout._replace(shape=shape, strides=strides)


def _program(activation: str | None, residual: Layout | None, out: Layout) -> Program:
    trace = Trace()
    h = trace.emit((ACCUMULATOR, 0))
    if residual:
        added = trace.emit((OPERAND, 0))
        if not residual.dtype.is_floating_point:
            added = trace.apply("mul", added, trace.emit((NUMBER, RESIDUAL_SCALE)))
        h = trace.apply("add", h, added)
    # Eight-bit results are bound by these few instructions. A positive scale commutes with ReLU, so the channels'
    # terms can hold it, and an unsigned result's saturation is a ReLU already.
    if activation and (activation, out.dtype) != ("relu", torch.uint8):
        h = trace.apply(activation, h)
    if not out.dtype.is_floating_point and (residual or activation not in (None, "relu")):
        h = trace.apply("mul", h, trace.emit((NUMBER, OUT_SCALE)))
    return trace.finish(h)._replace(numbers=(0.0,) * (OUT_SCALE + 1))  # each call supplies its own


def _can_stage(residual: Layout, out: Layout) -> bool:
    """See gemm/conv_epilogue.cuh."""
    whole = VECTOR_BYTES // out.dtype.itemsize
    return residual.dtype.itemsize == out.dtype.itemsize <= 2 and residual.whole_vectors(whole)


def plan_pack(source: Layout, out: Layout, left: int = 0) -> Launch:
    """Both are [..., width, channels]. `out` is dense, and has the source's first pixel `left` from its edge."""
    item = torch.int16 if source.dtype.itemsize == 2 else torch.int8  # only bits move
    run = min(out.shape[-1], VECTOR_BYTES // item.itemsize)
    runs = out.shape[-1] // run
    pixel_threads = min(MOST_PIXEL_THREADS, 1 << (runs - 1).bit_length())
    constants: Constants = {"Item": item, "RUN": run, "THREADS": THREADS, "BATCH": BATCH}
    arguments = Record(
        "Arguments",
        source=view("Source", source._replace(dtype=item), general=True),
        out=Address.of(out._replace(dtype=item)),
        pixels=out.rows,
        width=source.shape[-2],
        padded_width=out.shape[-2],
        left=left,
        channels=source.shape[-1],
        runs=runs,
        pixel_threads=pixel_threads,
        along_channels=int(source.strides[-1] == 1),
    )
    kernel, packed = assemble("pack_pixels", "ops/conv/pack.cuh", constants, arguments)
    return Launch(kernel, packed, clusters=ceil_div(out.rows * pixel_threads, THREADS * BATCH), threads=THREADS)


class _Planner:
    """Collects the launches that pack operands, and then the GEMM's."""

    def __init__(self, out: Layout) -> None:
        self.scratch, self.launches = Scratch(out.slot + 1), list[Launch]()

    def pack(self, source: Layout, width: int, channels: int, left: int = 0) -> Layout:
        copy = self.scratch.take((*source.shape[:-2], width, channels), source.dtype)
        self.launches.append(plan_pack(source, copy, left))
        return copy

    def addressable(self, source: Layout) -> Layout:
        if TensorMap.can_address_axes(source):
            return source
        *_, width, channels = source.shape
        return self.pack(source, width, row_pitch(channels, source.dtype)).narrow(-1, 0, channels)

    def matrix(self, weight: Layout, pitch: int) -> Layout:
        """[filters, ..., channels] as [filters, K], with each tap `pitch` from the last."""
        filters, *window, channels = weight.shape
        taps, one, step = math.prod(window), weight.narrow(0, 0, 1), weight.strides[-1] if channels > 1 else 1
        matrix = weight._replace(shape=(filters, taps * channels), strides=(weight.strides[0], step))
        if TensorMap.can_address(matrix) and (taps == 1 or (pitch == channels and one.row_axes() == [(taps, pitch)])):
            return matrix
        return _rows(self.pack(weight, window[-1], pitch))

    def fold(self, x: Layout, weight: Layout, window: Window) -> tuple[Layout, Layout, Window]:
        """For few channels. The pixels under a row of the window lie side by side, and so can be one tap.

        The GEMM sees an image whose pixels are those runs, which overlap in memory.
        """
        (height, size), (down, across), (top, left), (dilation, _), places, _ = window
        half = VECTOR_BYTES // 2 // x.dtype.itemsize
        channels = half if x.shape[-1] <= half and across % 2 == 0 else 2 * half  # every run must start on a vector
        starts = places[1] + (size - 1) // across  # the last few are never used, but keep all of them evenly spaced
        padded = self.pack(x, starts * across, channels, left)
        runs = padded._replace(
            shape=(*x.shape[:2], starts, size * channels), strides=(*padded.strides[:2], across * channels, 1)
        )
        matrix = _rows(self.pack(weight, tap_pitch(runs) // channels, channels))
        return runs, matrix, Window((height, 1), (down, 1), (top, 0), (dilation, 1), places, folded=True)

    def finish(self, problem: Problem, target: Target, every_size: bool) -> Plan:
        tilings = map(Tiling, candidates.variants(problem)) if every_size else [cost.choose(problem, target)]
        return Plan((*self.launches, *(build(problem, tiling) for tiling in tilings)), self.scratch.nbytes)


def _rows(packed: Layout) -> Layout:
    return packed._replace(shape=(packed.shape[0], packed.strides[0]), strides=(packed.strides[0], 1))


def _problem(
    x: Layout,
    matrix: Layout,
    taps: Window | Neighbours | None,
    out: Layout,
    channels: Channels,
    activation: str | None = None,
    residual: Layout | None = None,
) -> Problem:
    staged = residual if residual and _can_stage(residual, out) else None
    operand = None if staged else residual
    return Problem(
        x,
        (Segment(0, matrix.shape[0], ((matrix,),), (None,)),),
        matrix.shape[1],
        _program(activation, operand, out),
        out,
        (operand,) if operand else (),
        DENSE if x.dtype.is_floating_point else UnscaledInt8(),
        taps=taps,
        channels=channels,
        residual=staged,
    )


def _unless_single(values: Pair, counts: Pair) -> Pair:
    """A step that is never taken must not count against TMA's limits."""
    return values[0] if counts[0] > 1 else 1, values[1] if counts[1] > 1 else 1


def fits_when_padded(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether an int can count a filter's bytes and a weight's pixels, with taps padded to whole pieces."""
    filters, channels, height, width = shape
    piece_bytes, folded_pixel_bytes = LINE_BYTES // 2, VECTOR_BYTES // 2  # the fewest of each
    filter_bytes = height * width * round_up(channels * dtype.itemsize, piece_bytes)
    pixels = filters * height * round_up(width, piece_bytes // folded_pixel_bytes)
    return max(filter_bytes, pixels) <= MAX_EXTENT


def plan_conv2d(call: Any, target: Target, every_size: bool = False) -> Plan:
    """Of a ConvCall. every_size: a plan only to compile, with every kernel that another batch could need."""
    if call.x.numel() == 0:
        return Plan(())
    layouts, out = call.layouts(), call.result_layout()
    residual = layouts.residual and _channels_last(layouts.residual.expand(out.shape))
    x, weight, out = map(_channels_last, (layouts.x, layouts.weight, out))
    size, places = (weight.shape[1], weight.shape[2]), (out.shape[1], out.shape[2])
    stride, dilation = _unless_single(call.stride, places), _unless_single(call.dilation, size)
    window = Window(size, stride, tuple(call.padding[:2]), dilation, places)
    planner = _Planner(out)
    if x.shape[-1] * x.dtype.itemsize <= VECTOR_BYTES and size[1] > 1 and window.dilation[1] == 1:
        x, matrix, window = planner.fold(x, weight, window)
    else:
        x = planner.addressable(x)
        matrix = planner.matrix(weight, tap_pitch(x))
    plain = window == Window((1, 1), (1, 1), (0, 0), (1, 1), (x.shape[1], x.shape[2])) and TensorMap.can_address(x)
    taps = None if plain else window
    problem = _problem(x, matrix, taps, out, Channels(*layouts.vectors()), call.activation, residual)
    return planner.finish(problem, target, every_size)


def plan_gathered(layouts: tuple[Any, ...], out: Layout, target: Target, every_size: bool) -> Plan:
    """A convolution whose table [taps, rows of out] lists the rows of `features` under each tap."""
    features, neighbours, weight, bias = layouts
    planner = _Planner(out)
    features = planner.addressable(features)
    matrix = planner.matrix(_channels_last(weight), tap_pitch(features))
    problem = _problem(features, matrix, Neighbours(neighbours), out, Channels(bias=bias))
    return planner.finish(problem, target, every_size)
