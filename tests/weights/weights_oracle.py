"""Weights of every form beside what they stand for, and the accuracy rule against the dequantised operands."""

import math
from typing import NamedTuple

import torch
from four_bit_oracle import KINDS, four_bit
from linear.oracle import stock_linear, stock_norm
from traps import assert_accurate, fenced, poisoned

import warploom as wl

SCHEMES = ("w8a16", "w8a8", "fp8")
FORMS = (*SCHEMES, "fp8_blocks", "int4", "int4_ordered", "two_four", "block_sparse")
VARIANTS = ("w8a16_fp8", *(kind for kind in KINDS if kind not in FORMS))  # that differ only in how they dequantise
ACTIVATIONS = {"w8a8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
FP8 = torch.float8_e4m3fn


class Made(NamedTuple):
    weight: object
    dense: torch.Tensor  # fp64


def prune(weight):
    """Two of each four, at random."""
    n, k = weight.shape
    keep = torch.rand(n, -(-k // 4), 4, device=weight.device).argsort(-1) < 2
    return weight * keep.flatten(1)[:, :k]


def spread(grid, block, shape):
    return grid.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def checkpoint(data, scales, scheme, block=None):
    """Shared with tensors that have NaN, or INT8's largest value, past the end of each row and of the scales."""
    n, k = data.shape
    rows = torch.full((n, (k // 16 + 1) * 16), 0x7F, dtype=torch.int8, device=data.device).view(data.dtype)[:, :k]
    scales = fenced(*scales.shape, dtype=torch.float32, device=data.device).copy_(scales)
    weight = wl.QuantizedWeight(rows.copy_(data), scales, scheme, block=block)
    return Made(weight, data.double() * (spread(scales, block, data.shape) if block else scales[:, None]))


def make(form, n, k, device, dtype=torch.bfloat16):
    """Neighbouring rows and blocks differ in size, so that a scale from the wrong place shows."""
    dense = (torch.randn(n, k, device=device) * (torch.rand(n, 1, device=device) + 0.3) / max(1, k) ** 0.5).to(dtype)
    if form in SCHEMES:
        quantised = wl.quantize(dense, form)
        return checkpoint(quantised.data, quantised.scales, form)
    if form == "w8a16_fp8":
        quantised = wl.quantize(dense, "fp8")
        return checkpoint(quantised.data, quantised.scales, "w8a16")
    if form in KINDS:
        return Made(*four_bit(form, (n, k), device))
    if form == "fp8_blocks":
        scales = (torch.rand(-(-n // 128), -(-k // 128), device=device) + 0.3) / (64 * max(1, k) ** 0.5)
        return checkpoint((torch.randn(n, k, device=device) * 64).clamp(-448, 448).to(FP8), scales, "fp8", (128, 128))
    if form == "two_four":
        dense = prune(dense)
        return Made(wl.sparsify(dense, "2:4"), dense.double())
    keep = torch.rand(-(-n // 128), -(-k // 64), device=device) < 0.4
    keep[:1, -1:], keep[2:3], keep[3:4] = True, False, True  # the ragged last tile, an empty run and a full one
    dense = dense * spread(keep, (128, 64), (n, k))
    return Made(wl.sparsify(dense, (128, 64)), dense.double())


def inputs(*shape, device, dtype=torch.bfloat16, **layout):
    x = fenced(*shape, device=device, dtype=dtype, **layout)
    return x.mul_(torch.rand(*shape[:-1], 1, device=device) + 0.3)


def rounded(x, scheme):
    """What is left of each row in 8 bits, and its scale."""
    dtype, largest = ACTIVATIONS[scheme]
    peaks = torch.nn.functional.pad(x.double().abs(), (0, 1)).amax(-1, keepdim=True)
    scales = (peaks / largest).float().clamp(min=2.0**-126)
    values = x.float() / scales
    return (values.round() if dtype is torch.int8 else values).to(dtype).double() * scales, scales


def as_multiplied(x, scheme, norm=None):
    """The activations that wl.linear multiplies, read back through an identity weight."""
    eye = torch.eye(x.shape[-1], device=x.device).to(ACTIVATIONS[scheme][0])
    identity = wl.QuantizedWeight(eye, torch.ones((), device=x.device), scheme)
    return wl.linear(x, identity, norm=norm, out_dtype=torch.float32).double()


def normed_and_rounded(x, scheme, norm):
    """A value at a boundary may round either way after a norm, so take wl.linear's, if each is within half a step."""
    kind = "layer" if norm._centre else "rms"
    exact = stock_norm(x, kind, norm.weight, norm.bias, norm.eps, norm.offset, torch.float64)
    got, scales, eps = as_multiplied(x, scheme, norm), rounded(exact, scheme)[1], torch.finfo(x.dtype).eps
    half_step = scales / 2 if scheme == "w8a8" else torch.maximum(exact.abs() / 16, scales / 1024)
    allowed = half_step * (1 + 2 * eps) + eps * exact.abs() + 2**-20 * exact.abs().amax(-1, keepdim=True)
    assert ((got - exact).abs() <= allowed).all(), "norm(x) is not quantised to the nearest value"
    return got


class Job:
    """One call, with what it should give. `made` is a Made, or a tuple of them."""

    def __init__(self, x, made, bias=None, **options):
        blocks = (made,) if isinstance(made, Made) else made
        self.x, self.bias, self.options = x, bias, options
        self.weight = made.weight if isinstance(made, Made) else tuple(block.weight for block in blocks)
        self.in_place = options["out"].clone() if options.get("out", 0) is options.get("residual") else None
        seen, norm, scheme = x, options.get("norm"), getattr(blocks[0].weight, "scheme", None)
        if scheme in ACTIVATIONS:
            seen, norm = normed_and_rounded(x, scheme, norm) if norm else rounded(x, scheme)[0], None
        self.dense = dense = tuple(block.dense for block in blocks)
        self.exact, self.stock = (
            stock_linear(dtype, seen, dense, bias, **options | {"norm": norm}) for dtype in (torch.float64, x.dtype)
        )

    def run(self):
        """Into poisoned memory."""
        out = self.options.get("out")
        if out is None:
            with poisoned():
                return wl.linear(self.x, self.weight, self.bias, **self.options)
        whole = out.new_empty(0).set_(out.untyped_storage()).fill_(math.nan)
        if self.in_place is not None:
            out.copy_(self.in_place)
        assert wl.linear(self.x, self.weight, self.bias, **self.options) is out
        assert (~whole.isnan()).sum() == (~out.isnan()).sum(), "wrote outside out"
        return out.clone()

    def check(self):
        """The result, that a kernel made it, and that a rerun gives the same bits."""
        before = wl.stats()
        got = self.run()
        assert_accurate(got, self.stock, self.exact)
        assert got.dtype == self.options.get("out_dtype", self.options.get("out", self.x).dtype)
        assert wl.stats().fallbacks == before.fallbacks
        assert (wl.stats().launches > before.launches) == (got.is_cuda and got.numel() > 0)
        assert torch.equal(got, self.run())
        return got


# Each fusion of each form is another kernel to compile, so these few combine them, and the tests share them.
def plain(form, m, n, k, device):
    fast, form = form == "fp8_fast", form.removesuffix("_fast")
    options = {"out": fenced(m, n, pad=8, device=device), "constant_weight": True, "fast_accumulation": fast}
    return Job(inputs(m, k, device=device), make(form, n, k, device), **options)


def swiglu(form, m, n, k, device):
    weights, norm = (make(form, n, k, device), make(form, n, k, device)), wl.Norm.rms(fenced(k, device=device), 1e-5)
    return Job(inputs(m, k, device=device), weights, norm=norm, activation="silu", gated=True)


def halves(form, m, n, k, device):
    """Gate and up in one weight, so that the second may start inside a block or a tile."""
    gain, shift, bias = (fenced(size, dtype=torch.half, device=device) for size in (k, k, 2 * n))
    x, made = inputs(m, k, device=device, dtype=torch.half).add_(1), make(form, 2 * n, k, device, torch.half)
    return Job(x, made, bias, norm=wl.Norm.layer(gain, shift, 1e-5), activation="gelu", gated=True)


def qkv_in_place(form, m, n, k, device):
    weights = tuple(make(form, rows, k, device) for rows in (n, 72, 136))
    biases = fenced(n, device=device), None, fenced(136, device=device)
    hidden, scale = fenced(m, n + 208, device=device), fenced(n + 208, dtype=torch.float32, device=device)
    return Job(
        inputs(m, k, device=device), weights, biases, activation="relu", scale=scale, residual=hidden, out=hidden
    )


def odd_with_epilogue(form, m, n, k, device):
    x = inputs(1, m, k + 1, device=device, dtype=torch.half, shift=1)
    options = {
        "epilogue": lambda h, a: (h * a).tanh() + h,
        "operands": (fenced(m, 1, dtype=torch.half, device=device),),
    }
    out = fenced(1, m, n + 1, dtype=torch.float32, device=device)
    return Job(x, make(form, n + 1, k + 1, device, torch.half), scale=0.5, out=out, **options)
