"""Going over a weight a few rows at a time, so that no temporary is anywhere near its size."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from torch import Tensor

from warploom.runtime.checks import first_true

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
