"""`wl.sparsify`: a weight without its zeros."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from warploom.formats import blocks, two_four
from warploom.formats.pieces import check_finite, refuse
from warploom.formats.stored import Stored
from warploom.gemm.problem import Form
from warploom.runtime.checks import FLOATS, check_axes, check_matrix_extents, check_shape, check_tensor
from warploom.runtime.integers import ceil_div
from warploom.runtime.tracing import readable

PACKINGS: dict[str, Any] = {"2:4": two_four, "blocks": blocks}


class SparseWeight(Stored, exported_as="warploom.SparseWeight"):
    """What `wl.sparsify` returns."""

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype

    def __repr__(self) -> str:
        return f"SparseWeight({self._form.kind}, shape={list(self._shape)}, dtype={self.dtype}, device={self.device})"

    def to_dense(self) -> Tensor:
        """The weight with its zeros again, as a new tensor."""
        return PACKINGS[self._form.kind].unpack(self._shape, self._data, *self._sides)

    def _verified(self) -> Self:
        packing, shape, tensors = PACKINGS[self._form.kind], list(self._shape), (self._data, *self._sides)
        if len(shape) != 2 or min(shape) < 0 or self._form.block_scales:
            raise ValueError(f"its shape is {shape}, but must be [N, K], with no scales")
        check_tensor("data", self._data, FLOATS)
        for name, tensor, wanted in zip(
            ("data", *packing.SIDES), tensors, packing.shapes(shape, self._data), strict=True
        ):
            check_shape(name, tensor, wanted, f"for a weight of shape {shape}")
        if readable(self._data):
            packing.check_indices(shape, *tensors)
            check_finite("data", self._data)
        return self


def _kind(pattern: Any, is_bsr: bool) -> str:
    if isinstance(pattern, str) and pattern == "2:4":
        return pattern
    is_shape = isinstance(pattern, tuple | list) and len(pattern) == 2
    if (pattern is None and is_bsr) or (is_shape and all(isinstance(n, Integral) and int(n) > 0 for n in pattern)):
        return "blocks"
    raise ValueError(f"pattern is {pattern!r}, but must be '2:4' or a block shape such as (128, 128)")


def _check_bsr(weight: Tensor) -> None:
    """PyTorch does not, unless it is asked to."""
    starts, columns, values = weight.crow_indices().cpu(), weight.col_indices().cpu(), weight.values()
    if values.dim() != 3:
        raise ValueError(f"weight's blocks have shape {list(values.shape[1:])}, but must be matrices")
    down, across = (size // max(1, block) for size, block in zip(weight.shape, values.shape[1:], strict=True))
    whole = (down * values.shape[1], across * values.shape[2]) == weight.shape and len(starts) == down + 1
    if not whole or starts[0] != 0 or (starts.diff() < 0).any() or not starts[-1] == len(columns) == len(values):
        raise ValueError(f"weight.crow_indices() does not share out its {len(values)} blocks among its rows")
    refuse("weight.col_indices()", columns, lambda i: (i < 0) | (i >= across), f"but must be from 0 to {across - 1}")


def _bsr_rows(weight: Tensor, rows: slice) -> Tensor:
    height, width = weight.values().shape[1:]
    first, skipped = divmod(rows.start, height)
    starts = weight.crow_indices()[first : ceil_div(rows.stop, height) + 1].long()
    span = slice(int(starts[0]), int(starts[-1]))
    grid = weight.values().new_zeros(len(starts) - 1, weight.shape[1] // width, height, width)
    places = torch.repeat_interleave(starts.diff()), weight.col_indices()[span].long()
    grid.index_put_(places, weight.values()[span], accumulate=True)
    return grid.transpose(1, 2).flatten(2).flatten(0, 1)[skipped : skipped + rows.stop - rows.start]


def _rows(weight: Tensor, rows: slice) -> Tensor:
    dense = weight[rows] if weight.layout is torch.strided else _bsr_rows(weight, rows)
    check_finite("weight", dense, rows.start)
    return dense


def sparsify(weight: Tensor, pattern: str | Sequence[int] | None = None) -> SparseWeight:
    """A snapshot of `weight` [N, K] without the zeros that are in it. Nothing is pruned.

    weight: dense, or a PyTorch BSR tensor, which needs no pattern.
    pattern: "2:4", for at most two non-zeros in each four along K, or a block shape such as (128, 128).
    """
    is_bsr = isinstance(weight, Tensor) and weight.layout is torch.sparse_bsr
    check_tensor("weight", weight.values() if is_bsr else weight, FLOATS)
    check_axes("weight", weight, "N", "K")
    check_matrix_extents("weight", weight)
    kind, weight = _kind(pattern, is_bsr), weight.detach()
    if is_bsr and not weight.is_meta:
        _check_bsr(weight)
    data, *sides = PACKINGS[kind].pack(weight, partial(_rows, weight))
    return SparseWeight._of(Form(kind), data, sides, weight.shape)
