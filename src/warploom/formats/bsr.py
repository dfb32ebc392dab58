"""Reading the weight that `wl.sparsify` is given, which may be a PyTorch BSR tensor."""

import torch
from torch import Tensor

from warploom.formats.chunks import check_finite, refuse
from warploom.runtime.integers import ceil_div


def check_bsr(weight: Tensor) -> None:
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
    indices = torch.repeat_interleave(starts.diff()), weight.col_indices()[span].long()
    grid.index_put_(indices, weight.values()[span], accumulate=True)
    return grid.transpose(1, 2).flatten(2).flatten(0, 1)[skipped : skipped + rows.stop - rows.start]


def dense_rows(weight: Tensor, rows: slice) -> Tensor:
    """Raises unless they are finite."""
    dense = weight[rows] if weight.layout is torch.strided else _bsr_rows(weight, rows)
    check_finite("weight", dense, rows.start)
    return dense
