"""wl.conv2d's contract written out again with torch.nn.functional, and inputs that expose stray reads and writes."""

import math

import torch
import torch.nn.functional as F
from linear.oracle import ACTIVATIONS
from traps import PRODUCT_DEVICE, assert_accurate, fenced, poisoned, surrounded

import warploom as wl
from warploom.ops.conv.api import ConvCall
from warploom.ops.conv.reference import BatchNorm

HALF, BF = torch.float16, torch.bfloat16
ORDERS = {"nhwc": (0, 2, 3, 1), "nchw": (0, 1, 2, 3), "whcn": (3, 2, 1, 0)}


def placed(values, order="nhwc", shift=0, pad=0):
    """A copy with NaN around it, or in integers every bit set. `shift` and `pad` are as `fenced` has them."""
    axes = ORDERS[order]
    *outer, inner = (values.shape[axis] for axis in axes)
    filler = math.nan if values.is_floating_point() else -1 if values.is_signed() else 255
    stored = surrounded((*outer, inner + pad), filler, values.dtype, values.device, shift)[..., :inner]
    return stored.permute(*map(axes.index, range(4))).copy_(values)


def whole(device, *shape, dtype=HALF, low=-2, high=2, **where):
    """Small whole numbers, whose sums are exact in any order."""
    return placed(torch.randint(low, high + 1, shape, device=device).to(dtype), **where)


def normal(device, *shape, dtype=HALF, scale=1.0, **where):
    return placed((torch.randn(shape, device=device) * scale).to(dtype), **where)


def layer(device, n, c, h, w, k, r, s, dtype=HALF, **where):
    """x, weight and bias of whole numbers. `where` places x."""
    bias = fenced(k, dtype=dtype, device=device, scale=4).round_()
    return whole(device, n, c, h, w, dtype=dtype, **where), whole(device, k, c, r, s, dtype=dtype), bias


def statistics(device, k, dtype=torch.float32):
    """A batch norm, with an eps large enough to be missed."""
    mean, var, gain, shift = (fenced(k, dtype=dtype, device=device) for _ in range(4))
    return mean, var.abs_(), gain, shift, 0.25


def sums(dtype, x, weight, stride=1, padding=0, dilation=1, groups=1):
    """In fp64 without cuDNN, whose transforms are inexact and which is slow to meet a new shape."""
    operands = (t.to(PRODUCT_DEVICE or x.device, dtype).contiguous() for t in (x, weight))
    with torch.backends.cudnn.flags(enabled=dtype is not torch.float64):
        return F.conv2d(*operands, None, stride, padding, dilation, groups).to(x.device)


def stock_conv(dtype, x, weight, bias=None, *geometry, batch_norm=None, activation=None, residual=None, **named):
    """What a PyTorch user would write, in `dtype`."""
    h = sums(dtype, x, weight, *geometry, **named)
    h = h if bias is None else h + bias.to(dtype)[:, None, None]
    if batch_norm is not None:
        mean, var, gain, shift = (None if t is None else t.to(dtype).contiguous() for t in batch_norm[:4])
        gain = torch.ones_like(mean) if gain is None else gain
        h = F.batch_norm(h, mean, var, gain, torch.zeros_like(mean) if shift is None else shift, eps=batch_norm[4])
    return ACTIVATIONS[activation](h if residual is None else h + residual.to(dtype))


def run(function, x, *arguments, **options):
    """Calls into poisoned memory, and checks that a kernel made the result and that a rerun has the same bits."""
    before = wl.stats()
    with poisoned():
        got = function(x, *arguments, **options)
    assert wl.stats().fallbacks == before.fallbacks
    assert (wl.stats().launches > before.launches) == (x.is_cuda and got.numel() > 0 and x.numel() > 0)
    torch.testing.assert_close(function(x, *arguments, **options), got, rtol=0, atol=0, equal_nan=True)
    return got


def assert_same(got, exact):
    torch.testing.assert_close(got, exact.to(got.dtype), rtol=0, atol=0, equal_nan=True)


def check_exact(x, *arguments, **options):
    """For whole numbers, where the only error is the result's one rounding."""
    got = run(wl.conv2d, x, *arguments, **options)
    assert got.dtype == x.dtype
    assert_same(got, stock_conv(torch.float64, x, *arguments, **options))
    return got


def check_accurate(x, *arguments, **options):
    got = run(wl.conv2d, x, *arguments, **options)
    assert got.dtype == x.dtype
    assert_accurate(got, *(stock_conv(dtype, x, *arguments, **options) for dtype in (x.dtype, torch.float64)))
    return got


def operator(x, weight, bias=None, stride=1, padding=0, *, batch_norm=None, channels_last=True, **options):
    """The operator behind wl.conv2d, with the arguments that only wl.calibrate passes."""
    options |= {"stride": (stride,) * 2, "padding": (padding,) * 4, "batch_norm": batch_norm and BatchNorm(*batch_norm)}
    return ConvCall.overload(*ConvCall(x, weight, bias=bias, channels_last=channels_last, **options).flatten())
