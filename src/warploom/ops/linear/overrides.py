"""PyTorch's own linear layers, run on `wl.linear` when their weight is a PackedTensor."""

from typing import Any

import torch
from torch import Tensor

from warploom.formats.tensor import OVERRIDES, PackedTensor, packed_of
from warploom.ops.linear.api import linear
from warploom.runtime.precision import autocast


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool) -> Any:
    if (
        not isinstance(weight, PackedTensor)
        or weight.transposed != transposed
        or (bias is not None and bias.dim() != 1)
    ):
        return NotImplemented
    x, packed, bias = autocast(x), packed_of(weight), None if bias is None else autocast(bias)
    if type(x) is Tensor and x.is_contiguous():  # an eager call, to which the two views would add half as much again
        return linear(x, packed, bias)
    rows = linear(x.reshape(-1, x.shape[-1]), packed, bias)  # the backend can fuse only a matrix
    return rows.view(*x.shape[:-1], rows.shape[-1])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _run(input, weight, bias, transposed=False)


def _addmm(*args: Any, **options: Any) -> Any:
    """As GPT-2's Conv1D calls it."""
    return NotImplemented if options or len(args) != 3 else _run(args[1], args[2], args[0], transposed=True)


OVERRIDES.update({torch.nn.functional.linear: _linear, torch.addmm: _addmm})
