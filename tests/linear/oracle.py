"""wl.linear's contract written out again with torch.nn.functional, and tensors that expose stray reads and writes."""

import math

import torch
import torch.nn.functional as F
from traps import PRODUCT_DEVICE, assert_accurate, poisoned

import warploom as wl

ACTIVATIONS = {
    None: lambda h: h,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda h: F.gelu(h, approximate="tanh"),
    "silu": F.silu,
}


def stock_norm(x, kind, weight, bias, eps, offset, dtype):
    x, weight, bias = (None if t is None else t.to(dtype) for t in (x, weight, bias))
    if kind == "layer":
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    wide = torch.promote_types(dtype, torch.float32)
    gain = (1 if weight is None else weight.to(wide)) + offset
    return (F.rms_norm(x.to(wide), x.shape[-1:], None, eps) * gain).to(dtype)


def stock_linear(dtype, x, weight, bias=None, *, norm=None, activation=None, gated=False, scale=None, residual=None,
                 epilogue=None, operands=(), **_):  # fmt: skip
    """What a PyTorch user would write, in `dtype`."""

    def cast(t):
        return t.to(dtype) if isinstance(t, torch.Tensor) and t.dtype != torch.bool else t

    weights = weight if isinstance(weight, tuple) else (weight,)
    if isinstance(bias, tuple):
        bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, bias, strict=True)])
    if norm is not None:
        x = stock_norm(x, "layer" if norm._centre else "rms", norm.weight, norm.bias, norm.eps, norm.offset, dtype)
    arguments = cast(x).contiguous(), cast(torch.cat(weights)), cast(bias)
    h = F.linear(*(t if t is None else t.to(PRODUCT_DEVICE or x.device) for t in arguments)).to(x.device)
    half = h.shape[-1] // 2
    h = ACTIVATIONS[activation](h[..., :half]) * h[..., half:] if gated else ACTIVATIONS[activation](h)
    h = h if scale is None else h * cast(scale)
    h = h if residual is None else h + cast(residual)
    return h if epilogue is None else epilogue(h, *map(cast, operands))


def check_linear(x, weight, bias=None, **options):
    """Calls wl.linear into poisoned memory, and checks the result, that a kernel made it, and that a rerun agrees."""
    exact, stock = (stock_linear(dtype, x, weight, bias, **options) for dtype in (torch.float64, x.dtype))
    out = options.get("out")
    if out is not None:
        whole = torch.empty(0, dtype=out.dtype, device=out.device).set_(out.untyped_storage()).fill_(math.nan)
    before = wl.stats()
    with poisoned():
        got = wl.linear(x, weight, bias, **options)
    assert_accurate(got, stock, exact)
    assert got.dtype == options.get("out_dtype", (x if out is None else out).dtype)
    assert wl.stats().fallbacks == before.fallbacks
    assert (wl.stats().launches > before.launches) == (x.is_cuda and got.numel() > 0)
    if out is not None:
        assert got is out
        assert (~whole.isnan()).sum() == out.numel(), "wrote outside out"
    assert torch.equal(got.clone(), wl.linear(x, weight, bias, **options))
    return got
