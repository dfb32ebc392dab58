"""Matrices that read the same input, such as q, k and v, in as few launches as their formats allow."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from warploom.formats.format import ROWS
from warploom.formats.packed import PackedWeight, Weight, concatenate, format_of, parts_of
from warploom.ops.linear.api import linear
from warploom.runtime.precision import exact_dtype


def kind_of(weight: Weight) -> tuple[Any, ...]:
    """Weights of one kind run on the same kernels."""
    return format_of(weight), *(part.dtype for part in parts_of(weight))


def _joined(weights: Sequence[Any]) -> PackedWeight | None:
    """As one matrix, of which each then becomes a view, so that no memory is held twice."""
    heights = [weight.shape[0] for weight in weights]
    if not (whole := concatenate(weights)) or not all(whole.format.can_narrow(ROWS, height) for height in heights):
        return None
    for weight, start, height in zip(weights, accumulate(heights, initial=0), heights, strict=False):
        weight.format, weight.parts = whole.format, whole.format.narrow(whole.parts, ROWS, start, height)
    return whole


def _times(up: Tensor, gate: Tensor) -> Tensor:
    return up * gate


def _apart(
    calls: Sequence[Callable[..., Tensor]], heights: list[int], x: Tensor, gated: bool = False, **options: Any
) -> Tensor:
    """What `wl.linear` would make of the blocks of one weight."""
    if gated:
        norm, activation = options.get("norm"), options.pop("activation")
        gate = calls[0](x, norm=norm, activation=activation, out_dtype=exact_dtype(x.dtype))
        return calls[1](x, epilogue=_times, operands=(gate,), **options)
    if (out := options.pop("out", None)) is None:
        out = x.new_empty(*x.shape[:-1], sum(heights), dtype=options.get("out_dtype"))
    for call, columns in zip(calls, out.split(heights, -1), strict=True):
        call(x, out=columns, **options)
    return out


def together(weights: Sequence[Weight], biases: Sequence[Any], **options: Any) -> Callable[..., Tensor]:
    """`wl.linear` with these row blocks, which keep the checkpoint's values and width even if their formats differ."""
    heights, formats = [weight.shape[0] for weight in weights], list(map(format_of, weights))
    bias: Any = tuple(biases) if any(each is not None for each in biases) else None
    alike, call = len(set(map(kind_of, weights))) == 1, partial(linear, constant_weight=True)
    ordered = len(weights) > 1 and any(format and format.ordered for format in formats)  # each would gather x again
    if (ordered or not alike) and (whole := _joined(weights)):
        if bias:
            zero = next(each for each in bias if each is not None).new_zeros
            bias = torch.cat([zero(size) if each is None else each for each, size in zip(bias, heights, strict=True)])
        return partial(call, weight=whole, bias=bias, **options)
    if alike:
        return partial(call, weight=tuple(weights), bias=bias, **options)
    pairs = zip(weights, bias or [None] * len(weights), strict=True)
    runs = [list(zip(*run, strict=True)) for _, run in groupby(pairs, lambda pair: kind_of(pair[0]))]
    heights = [sum(weight.shape[0] for weight in run) for run, _ in runs]
    return partial(_apart, [together(*run) for run in runs], heights, **options)
