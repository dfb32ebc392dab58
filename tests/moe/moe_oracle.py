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


def as_gpt_oss(call):
    """The options of its experts, with a limit that binds."""
    x, (count, hidden, inner) = call["x"], call["down"].shape
    biases = {"gate_up_bias": (count, 2 * inner), "down_bias": (count, hidden)}
    options = {name: normal(x.device.type, *shape, dtype=x.dtype) for name, shape in biases.items()}
    return call | options | {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0, "interleaved": True}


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


def stock_moe(dtype, x, gate_up, down, ids, weights, activation="silu", **more):
    alpha, limit, offset = more.get("alpha", 1), more.get("limit", torch.inf), more.get("up_offset", 0)
    biases = [more[name].to(dtype) if name in more else [0] * down.shape[0] for name in ("gate_up_bias", "down_bias")]
    first, second = _product(gate_up, dtype, x.dtype), _product(down, dtype, x.dtype)
    rows, ids, weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (x, ids, weights))
    out = rows.new_zeros(*ids.shape, x.shape[-1], dtype=dtype)
    for expert in set(ids.unique().tolist()) & set(range(down.shape[0])):
        tokens, choices = torch.where(ids == expert)
        sums = first(rows[tokens], expert) + biases[0][expert]
        gate, up = sums.unflatten(1, (-1, 2)).unbind(2) if more.get("interleaved") else sums.chunk(2, -1)
        middle = ACTIVATIONS[activation](alpha * gate.clamp(max=limit)) / alpha * (up.clamp(-limit, limit) + offset)
        out[tokens, choices] = (second(middle, expert) + biases[1][expert]) * weights[tokens, choices, None].to(dtype)
    total = out.sum(1).view(x.shape)
    if "shared" in more:
        gate, up = F.linear(x.to(dtype), more["shared"][0].to(dtype)).chunk(2, -1)
        share = F.linear(x.to(dtype), more["shared_gate"].to(dtype)).sigmoid() if "shared_gate" in more else 1
        total = total + share * F.linear(ACTIVATIONS[activation](gate) * up, more["shared"][1].to(dtype))
    return total + more["residual"].to(dtype) if "residual" in more else total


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
