"""The meaning of `wl.Norm`, in plain PyTorch."""

from typing import Any

import torch

from warploom.runtime.precision import exact_dtype


def normalise(x: torch.Tensor, norm: Any) -> torch.Tensor:
    """By a `wl.Norm`."""
    h = x.to(exact_dtype(x.dtype))
    if norm._centre:
        h = h - h.mean(-1, keepdim=True)
    h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + norm.eps)
    h = h * ((1 if norm.weight is None else norm.weight.to(h.dtype)) + norm.offset)
    if norm.bias is not None:
        h = h + norm.bias.to(h.dtype)
    return h.to(x.dtype).contiguous()
