"""Making a four-bit weight's parts, a few rows at a time: from a checkpoint's values, a dense weight or other parts.

Which column is in which group decides the format and the shapes, so that is worked out on the host, in NumPy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warploom.formats import nibbles
from warploom.formats.chunks import check_finite, chunks
from warploom.formats.format import COLUMNS, ROWS, Parts, Shape
from warploom.formats.four_bit import FOUR_BIT, SYMMETRIC_ZERO, FourBit, Rows, places_of
from warploom.formats.nibbles import STRIP, UNIT
from warploom.runtime.integers import ceil_div, round_up
from warploom.torch_private.tracing import readable

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Source:
    """A four-bit weight as a checkpoint would have it, but read only when its rows are asked for."""

    scheme: str
    shape: Shape
    groups: Indices  # of each column: [K], after any experts
    read: Callable[..., Rows]  # of any expert, and then a slice of rows
    device: torch.device
    scale_dtype: torch.dtype
    zeros: bool
    largest_group: int  # that may be stored


def runs(shape: Shape, group: int, shuffled: bool = False) -> Indices:
    """Groups of so many columns. Shuffled, they stand in for an activation order that cannot be read."""
    columns = np.random.default_rng(0).permutation(shape[-1]) if shuffled else np.arange(shape[-1])
    return np.broadcast_to(columns // group, (*shape[:ROWS], shape[-1]))


def rounded(weight: Tensor, format: FourBit, group: int) -> Source:
    """A dense weight, rounded to the nearest in the format's scheme."""
    shape, columns = tuple(weight.shape), weight.shape[-1]
    size = max(1, min(group, columns))

    def read(*index: Any) -> Rows:
        rows = weight[index]
        if missing := -columns % size:  # which must leave the last group's range as it is
            rows = torch.cat((rows, rows[:, -1:].expand(-1, missing)), 1)
        values, scales, zeros = format.round(rows.unflatten(1, (-1, size)))
        return Rows(values.flatten(1)[:, :columns], scales, zeros)

    if readable(weight):
        check_finite("weight", weight)
    dtype = format.round(weight.new_empty(0, 0, 1)).scales.dtype
    return Source(format.scheme, shape, runs(shape, group), read, weight.device, dtype, format.zeros, group)


def stored(format: FourBit, parts: Parts, shape: Shape) -> Source:
    """What these parts hold."""

    def read(*index: Any) -> Rows:
        *expert, rows = index
        first = rows.start - rows.start % STRIP
        strips = format.narrow([part[*expert, ...] for part in parts], ROWS, first, rows.stop - first)
        found = format.stored_rows(strips, slice(rows.start - first, rows.stop - first))
        return found._replace(values=format.own_columns(found.values, strips, shape[-1]))

    if not format.ordered:
        groups = runs(shape, format.group)
    elif parts[-1].is_meta:
        groups = runs(shape, 1, shuffled=True) * parts[-1].shape[-1] // max(1, shape[-1]) // format.group
    else:
        groups = places_of(parts[-1], shape[-1]).cpu().numpy() // format.group
    return Source(format.scheme, shape, groups, read, parts[0].device, parts[1].dtype, format.zeros, format.group)


def narrowed(source: Source, axis: int, start: int, length: int) -> Source:
    shape, columns = list(source.shape), slice(start, start + length) if axis == COLUMNS else slice(None)
    shape[axis], first = length, start if axis == ROWS else 0

    def read(*index: Any) -> Rows:
        *expert, rows = index
        found = source.read(*expert, slice(first + rows.start, first + rows.stop))
        return found._replace(values=found.values[:, columns])

    return replace(source, shape=tuple(shape), groups=source.groups[..., columns], read=read)


def _common_groups(blocks: Sequence[Source]) -> Indices | None:
    """Those of the block with the most, if each of them lies within one group of every other block."""
    finest = max((block.groups for block in blocks), key=lambda groups: len(np.unique(groups)))
    nested = (_regrouping(finest, block.groups)[finest] == block.groups for block in blocks)
    return finest if all(each.all() for each in nested) else None


def _regrouping(finer: Indices, coarser: Indices) -> Indices:
    """The coarser group that holds each finer one."""
    holders = np.zeros(finer.max(initial=-1) + 1, np.int64)
    holders[finer] = coarser
    return holders


def stacked(experts: Sequence[Sequence[Source]]) -> Source | None:
    """From each expert's row blocks. None if their schemes differ, or the orders of one expert's blocks."""
    every, found = [block for blocks in experts for block in blocks], [_common_groups(blocks) for blocks in experts]
    groups = [each for each in found if each is not None]
    if len(groups) < len(experts) or len({block.scheme for block in every}) > 1:
        return None
    first, zeros = every[0], any(block.zeros for block in every)
    dtype = first.scale_dtype if all(block.scale_dtype is first.scale_dtype for block in every) else torch.float32

    def piece(block: Source, finer: Indices, rows: slice) -> list[Tensor]:
        values, scales, own = block.read(rows)
        holders = torch.from_numpy(_regrouping(finer, block.groups)).to(first.device)
        own = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8) if own is None else own
        return [values, scales[:, holders].to(dtype), *[own[:, holders]] * zeros]

    def read(expert: int, rows: slice) -> Rows:
        pieces, blocks = [], experts[expert]
        for block, start in zip(blocks, accumulate((block.shape[0] for block in blocks), initial=0), strict=False):
            own = slice(max(0, rows.start - start), min(block.shape[0], rows.stop - start))
            pieces += [piece(block, groups[expert], own)] if own.start < own.stop else []
        return Rows(*map(torch.cat, zip(*pieces, strict=True)))

    shape = len(experts), sum(block.shape[0] for block in experts[0]), first.shape[1]
    largest = min(block.largest_group for block in every)
    return Source(first.scheme, shape, np.stack(groups), read, first.device, dtype, zeros, largest)


class _Sorted(NamedTuple):
    """A matrix's columns, group by group."""

    columns: Indices
    counts: Indices  # of each group that has any

    def fills(self, group: int) -> bool:
        return not (self.counts[:-1] % group).any()

    def places(self, group: int) -> Indices:
        """Where each is stored, once all the groups but the last are padded to multiples of `group`."""
        padding = -self.counts % group
        return np.arange(len(self.columns)) + np.repeat(padding.cumsum() - padding, self.counts)


def _format(source: Source, matrices: Sequence[_Sorted]) -> FourBit:
    """With the largest groups that need no padding, or else the smallest."""
    alike = [each for each in FOUR_BIT if each.scheme == source.scheme and each.zeros == source.zeros]
    sizes = [each.group for each in alike if each.group <= source.largest_group]
    filled = [size for size in sizes if all(matrix.fills(size) for matrix in matrices)]
    ordered = not filled or any((np.diff(matrix.columns) < 0).any() for matrix in matrices)
    return next(each for each in alike if (each.group, each.ordered) == (max(filled, default=min(sizes)), ordered))


def pack(source: Source) -> tuple[FourBit, Parts]:
    """The format that suits it, and its parts."""
    (*experts, height, width), device = source.shape, source.device
    each_groups = {expert: source.groups[expert] for expert in np.ndindex(*experts)}
    matrices = [
        _Sorted(np.argsort(g, kind="stable"), np.unique(g, return_counts=True)[1]) for g in each_groups.values()
    ]
    format = _format(source, matrices)
    each_places = [matrix.places(format.group) for matrix in matrices]
    depth = round_up(int(max(each.max(initial=-1) for each in each_places)) + 1, UNIT) if format.ordered else width
    dtypes = (source.scale_dtype if part.name == "scales" else part.dtypes[0] for part in format.parts)
    layout = zip(format.parts, format.stored_shapes(source.shape, depth), dtypes, strict=True)
    parts = tuple(part.empty(shape, dtype, device) for part, shape, dtype in layout)
    if device.type == "meta" or not width:
        return format, parts
    for (expert, groups), matrix, places in zip(each_groups.items(), matrices, each_places, strict=True):
        order = np.full(round_up(depth, UNIT), -1)
        order[places] = matrix.columns
        # Padding repeats the column before it, so it is finite wherever the weight is.
        filled = order[np.maximum.accumulate(np.where(order < 0, 0, np.arange(len(order))))]
        columns = torch.from_numpy(filled).to(device)
        picks = torch.from_numpy(groups[filled[: depth : format.group]]).to(device)  # for each stored group
        if format.ordered:
            parts[-1][expert] = torch.from_numpy(order)
        for (rows,) in chunks((height, width), STRIP):
            values, scales, zeros = source.read(*expert, rows)
            if format.ordered or width % UNIT:
                values = values.gather(1, columns.expand(len(values), -1))
            strips = *expert, slice(rows.start // STRIP, ceil_div(rows.stop, STRIP))
            parts[0][strips] = nibbles.pack_values(values)
            parts[1][strips] = nibbles.pack_groups(scales[:, picks])
            if zeros is not None:
                parts[2][strips] = nibbles.pack_groups(zeros[:, picks])
    return format, parts
