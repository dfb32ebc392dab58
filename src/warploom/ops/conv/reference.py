"""The meaning of `wl.conv2d`, in plain PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom.gemm.program import PRIMITIVES
from warploom.ops.fields import Runtime
from warploom.runtime.precision import exact_dtype, without_autocast


@dataclass(eq=False)
class BatchNorm:
    mean: Tensor
    var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: Runtime[float]


def convolve(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Tensor:
    """The sums, in the dtype of all that follows them. padding is (top, left, bottom, right)."""
    exact = exact_dtype(x.dtype)
    wide = exact if x.is_floating_point() else torch.float64  # which holds sums of bytes exactly
    x, (top, left, bottom, right) = x.to(wide), padding
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    with without_autocast(x):
        return F.conv2d(x, weight.to(wide), None, tuple(stride), (top, left), tuple(dilation), groups).to(exact)


def _by_channel(h: Tensor, scale: Tensor | None, bias: Tensor | None, norm: BatchNorm | None) -> Tensor:
    steps = [(scale, bias)]
    if norm:
        spread = torch.rsqrt(norm.var.to(h.dtype) + norm.eps)
        steps += (None, -norm.mean), (spread, None), (norm.weight, norm.bias)
    for factor, term in steps:
        h = h if factor is None else h * factor.to(h.dtype)[:, None, None]
        h = h if term is None else h + term.to(h.dtype)[:, None, None]
    return h


def conv2d(call: Any, out: Tensor) -> Tensor:
    """Of a ConvCall. Integers round half to even and saturate, and NaN becomes 0."""
    x, residual = call.x, call.residual
    if x.numel() and out.numel():
        h = convolve(x, call.weight, call.stride, call.padding, call.dilation, call.groups)
    else:
        h = torch.zeros_like(out, dtype=exact_dtype(x.dtype))
    h = _by_channel(h, call.scale, call.bias, call.batch_norm)
    if residual is not None:
        h = h + residual.to(h.dtype) * (1.0 if residual.is_floating_point() else call.residual_scale)
    if call.activation is not None:
        h = PRIMITIVES[call.activation].reference(h)
    if not out.is_floating_point():
        limits = torch.iinfo(out.dtype)
        h = (h * call.out_scale).nan_to_num(0.0).round().clamp(limits.min, limits.max)
    return out.copy_(h)
