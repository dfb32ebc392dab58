"""The contract of the mixture-of-experts operators, written out again, and inputs for them."""

import torch
import torch.nn.functional as F
from attention.attention_inputs import BF, normal, place
from four_bit_oracle import KINDS, four_bit
from linear.oracle import ACTIVATIONS
from traps import PRODUCT_DEVICE, assert_accurate, poisoned

import warploom as wl

FP8 = torch.float8_e4m3fn
SCHEMES = ["dense", "w8a16", "w8a8", "fp8", "fp8 blocks"]


def experts(device, count, n, k, scheme="dense", dtype=BF):
    """Their rows differ in size, so that a scale from the wrong place shows."""
    if scheme in KINDS:
        return four_bit(scheme, (count, n, k), device)[0]
    values = torch.randn(count, n, k, device=device) * max(k, 1) ** -0.5
    if scheme == "fp8 blocks":
        scales = (0.5 + torch.rand(count, -(-n // 128), -(-k // 128), device=device)) / 64
        return wl.QuantizedWeight((values * 64).to(FP8), scales, "fp8", block=(128, 128))
    values = (values * (0.5 + torch.rand(count, n, 1, device=device))).to(dtype)
    return place(values) if scheme == "dense" else wl.quantize(values, scheme)


def layer(device, tokens, count=8, top_k=2, hidden=256, inner=128, scheme="dense", dtype=BF):
    weights, ids = torch.rand(tokens, count, device=device).topk(top_k)
    return {
        "x": normal(device, tokens, hidden, dtype=dtype),
        "gate_up": experts(device, count, 2 * inner, hidden, scheme, dtype),
        "down": experts(device, count, hidden, inner, scheme, dtype),
        "ids": place(ids),
        "weights": place(weights.softmax(-1)),
    }


def _product(weight, dtype, own):
    """(rows, expert) -> rows @ weight[expert].T in `dtype`, of operands that are as the scheme rounds them."""
    scheme = getattr(weight, "scheme", "dense")
    dense = (weight if scheme == "dense" else weight.dequantize(torch.float64)).to(dtype)

    def multiply(rows, expert):
        if scheme in ("w8a8", "fp8"):
            rows = rows.to(own).float()
            peaks = rows.abs().amax(-1, keepdim=True)
            scales = (peaks / torch.full_like(peaks, 127 if scheme == "w8a8" else 448)).clamp(min=2.0**-126)
            rows = ((rows / scales).round() if scheme == "w8a8" else (rows / scales).to(FP8)).double() * scales
        where = PRODUCT_DEVICE or rows.device
        return F.linear(rows.to(where, dtype), dense[expert].to(where).contiguous()).to(rows.device)

    return multiply


def stock_moe(dtype, x, gate_up, down, ids, weights, activation="silu"):
    first, second = _product(gate_up, dtype, x.dtype), _product(down, dtype, x.dtype)
    rows, ids, weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (x, ids, weights))
    out = rows.new_zeros(*ids.shape, x.shape[-1], dtype=dtype)
    for expert in set(ids.unique().tolist()) & set(range(down.shape[0])):
        tokens, choices = torch.where(ids == expert)
        gate, up = first(rows[tokens], expert).chunk(2, -1)
        out[tokens, choices] = second(ACTIVATIONS[activation](gate) * up, expert) * weights[tokens, choices, None].to(
            dtype
        )
    return out.sum(1).view(x.shape)


def stock_grouped(dtype, x, weight, ends):
    multiply, out, first = _product(weight, dtype, x.dtype), x.new_zeros(len(x), weight.shape[1], dtype=dtype), 0
    for expert, end in enumerate(ends.tolist()):
        if end > first:
            out[first:end], first = multiply(x[first:end], expert), end
    return out


def _check(operator, stock, x, **call):
    """The result, that kernels made it, and that a rerun gives the same bits."""
    before = wl.stats()
    with poisoned():
        got = operator(x, **call)
    assert_accurate(got, stock(x.dtype, x, **call), stock(torch.float64, x, **call))
    assert got.dtype == x.dtype and got.is_contiguous()
    assert wl.stats().fallbacks == before.fallbacks
    assert (wl.stats().launches > before.launches) == (x.is_cuda and got.numel() > 0)
    assert torch.equal(got, operator(x, **call))
    return got


def check_moe(**call):
    return _check(wl.moe, stock_moe, **call)


def check_grouped(x, weight, ends):
    return _check(wl.grouped_linear, stock_grouped, x, weight=weight, ends=ends)
