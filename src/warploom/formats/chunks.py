"""Going over a weight a few rows at a time, so that no temporary is anywhere near its size."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from warploom.runtime.checks import first_true
from warploom.runtime.integers import ceil_div

CHUNK = 2**23  # elements


def chunks(shape: Sequence[int], multiple: int = 1) -> Iterator[tuple[Any, ...]]:
    """Indices that cut [..., N, K] into matrices, each of which starts at a multiple of so many rows."""
    *outer, rows, columns = shape
    step = max(1, CHUNK // (max(1, columns) * multiple)) * multiple
    for *matrix, start in product(*map(range, outer), range(0, rows, step)):
        yield *matrix, slice(start, min(start + step, rows))


def refuse(name: str, tensor: Tensor, wrong: Callable[[Tensor], Tensor], why: str, first_row: int = 0) -> None:
    """Raise for the first element that is `wrong`. `tensor` may be the rows from `first_row` of what is so named."""
    for index in chunks(tensor.shape) if tensor.dim() > 1 else [()]:
        if (found := first_true(wrong(tensor[index]))) is not None:
            value = tensor[index][tuple(found)].item()
            place = [*index[:-1], first_row + index[-1].start + found[0], found[1]] if index else found
            raise ValueError(f"{name}{place or ''} is {value}, {why}")


def check_finite(name: str, tensor: Tensor, first_row: int = 0) -> None:
    refuse(name, tensor, lambda chunk: ~chunk.float().isfinite(), "but must be finite in fp32", first_row)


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
    """Of a dense or BSR weight. Raises unless they are finite."""
    dense = weight[rows] if weight.layout is torch.strided else _bsr_rows(weight, rows)
    check_finite("weight", dense, rows.start)
    return dense
