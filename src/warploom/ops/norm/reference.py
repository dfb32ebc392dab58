"""The meaning of `wl.Norm`, in plain PyTorch."""

import torch

from warploom.runtime.precision import exact_dtype


def normalise(
    x: torch.Tensor, centre: bool, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float, offset: float
) -> torch.Tensor:
    h = x.to(exact_dtype(x.dtype))
    if centre:
        h = h - h.mean(-1, keepdim=True)
    h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    h = h * ((1 if weight is None else weight.to(h.dtype)) + offset)
    if bias is not None:
        h = h + bias.to(h.dtype)
    return h.to(x.dtype).contiguous()
