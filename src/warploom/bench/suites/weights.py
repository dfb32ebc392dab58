"""Quantised and sparse weights, against cuBLAS on the dense 16-bit weight and PyTorch's own kernels for the format.

A case's inputs are all tensors: x, the dense weight, and the parts of ours.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant, inductor
from warploom.bench.suites.gemm import LLAMA_LAYERS
from warploom.bench.timing import Function
from warploom.formats.api import unwrap
from warploom.formats.packed import PackedWeight
from warploom.formats.quantized import quantize_rows
from warploom.formats.registry import FORMATS, quantized_format
from warploom.runtime.integers import ceil_div
from warploom.torch_private import aten

BLOCK, ONE_IN = 128, 4
GROUP, TINYGEMM_ROWS = 128, 64  # beyond those rows, PyTorch's INT4 kernel is far slower than cuBLAS


def _ours(format: str, x: Tensor, dense: Tensor, *parts: Tensor) -> Tensor:
    return wl.linear(x, PackedWeight(FORMATS[format], parts, dense.shape))


def _cublas(x: Tensor, dense: Tensor, *_: Tensor) -> Tensor:
    return F.linear(x, dense)


def _int_mm(x: Tensor, _: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    steps = x.abs().amax(1, keepdim=True).float() / 127
    return (aten.int_mm((x / steps).round().to(torch.int8), data.T) * steps * scales).to(x.dtype)


def _scaled_mm(x: Tensor, _: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    """Like ours, it promotes its partial sums to fp32."""
    steps = x.abs().amax(1, keepdim=True).float() / 448
    return aten.scaled_mm((x / steps).to(data.dtype), data.T, steps, scales[None], out_dtype=x.dtype)


def quantised(scheme: str, random: Random, m: int, n: int, k: int) -> Case:
    """Every contender takes 16-bit x and gives a 16-bit result, so quantising x is timed too."""
    peers: dict[str, Function] = {"cublas": _cublas}
    if scheme == "w8a8" and m > 16 and n % 8 == k % 16 == 0:  # PyTorch refuses other shapes
        peers["inductor"] = inductor(_int_mm)
    if scheme == "fp8" and n % 16 == k % 16 == 0:
        peers["inductor"] = inductor(_scaled_mm)

    def inputs() -> tuple[Tensor, ...]:
        dense = random(n, k, std=k**-0.5)
        weight = wl.quantize(dense, scheme)
        return random(m, k), dense, weight.data, weight.scales

    def dequantised(x: Tensor, _: Tensor, data: Tensor, scales: Tensor) -> Tensor:
        if dtype := FORMATS[scheme].policy.activations:
            values, row_scales = quantize_rows(x, dtype)
            x = (values.float() * row_scales[:, None]).to(x.dtype)
        return F.linear(x, (data.float() * scales[:, None]).to(x.dtype))

    return Case(
        inputs=inputs,
        ours=partial(_ours, scheme),
        peers=peers,
        flops=2 * m * n * k,
        elements=m * k + n * k // 2 + m * n,
        stock=dequantised,
    )


def four_bit(scheme: str, random: Random, m: int, n: int, k: int) -> Case:
    """The dense weight has the rounded values. The last two inputs may hold them for PyTorch's INT4 kernel."""
    format, peers = quantized_format(scheme), dict[str, Function](cublas=_cublas)
    supported = random.device == "cuda" and random.dtype is torch.bfloat16 and n % 8 == k % GROUP == 0
    if scheme == "w4a16" and supported and m <= TINYGEMM_ROWS:
        peers["tinygemm"] = lambda x, *weights: aten.int4_mm(x, weights[-2], GROUP, weights[-1])

    def inputs() -> tuple[Tensor, ...]:
        weight = wl.quantize(random(n, k, std=k**-0.5), scheme)
        theirs = _for_tinygemm(weight) if "tinygemm" in peers else ()
        return random(m, k), weight.dequantize(random.dtype), *unwrap(weight).parts, *theirs

    return Case(
        inputs=inputs,
        ours=lambda *tensors: _ours(format.name, *tensors[: 2 + len(format.parts)]),
        peers=peers,
        flops=2 * m * n * k,
        elements=m * k + n * k * 17 // 64 + m * n,
    )


def _for_tinygemm(weight: wl.QuantizedWeight) -> tuple[Tensor, Tensor]:
    """It takes two values to a byte, and computes (value - 8) * scale + offset."""
    values, scales, zeros = weight.data, weight.scales, weight.zeros
    assert zeros is not None
    groups = torch.stack([scales, (8 - zeros.to(scales.dtype)) * scales], -1).transpose(0, 1).contiguous()
    return aten.int4_pack(values[:, 0::2] << 4 | values[:, 1::2], 8), groups


def two_of_four(random: Random, m: int, n: int, k: int) -> Case:
    """The last input is the weight in cuSPARSELt's format. FLOP/s count the zeros too, as NVIDIA's do."""
    peers: dict[str, Function] = {"cublas": _cublas}
    if random.device == "cuda" and torch.backends.cusparselt.is_available() and m % 8 == n % 32 == k % 64 == 0:
        peers["cusparselt"] = lambda x, *weights: aten.cslt_sparse_mm(weights[-1], x.T)  # its result is transposed

    def inputs() -> tuple[Tensor, ...]:
        fours = random(n, ceil_div(k, 4), 4, std=k**-0.5)
        smallest = fours.abs().topk(2, largest=False).indices
        dense = fours.scatter_(-1, smallest, 0).flatten(1)[:, :k].contiguous()
        compressed = aten.cslt_compress(dense) if "cusparselt" in peers else dense[:0]
        return random(m, k), dense, *unwrap(wl.sparsify(dense, "2:4")).parts, compressed

    return Case(
        inputs=inputs,
        ours=lambda *tensors: _ours("2:4", *tensors[:-1]),
        peers=peers,
        flops=2 * m * n * k,
        elements=m * k + n * k * 9 // 16 + m * n,
    )


def quarter(random: Random, m: int, n: int, k: int) -> Case:
    """The weight keeps a random quarter of its blocks."""

    def inputs() -> tuple[Tensor, ...]:
        down, across = ceil_div(n, BLOCK), ceil_div(k, BLOCK)
        keep = torch.randperm(down * across, device=random.device).view(down, 1, across, 1) % ONE_IN == 0
        dense = (random(down, BLOCK, across, BLOCK, std=k**-0.5) * keep).view(down * BLOCK, -1)[:n, :k].contiguous()
        return random(m, k), dense, *unwrap(wl.sparsify(dense, (BLOCK, BLOCK))).parts

    return Case(
        inputs=inputs,
        ours=partial(_ours, "blocks"),
        peers={"cublas": _cublas},
        flops=2 * m * n * k // ONE_IN,
        elements=m * k + n * k // ONE_IN + m * n,
    )


_SMALL_M = [(m, *layer) for m in (1, 16) for layer in LLAMA_LAYERS[2:]]
_LARGE_M = [(32, 4096, 14336), (4096, 4096, 4096), (8192, 8192, 8192)]
_MANY_M = [(m, *layer) for m in (64, 256, 4096) for layer in LLAMA_LAYERS[2:]]
_DECODE = [(m, *layer) for m in (1, 16) for layer in LLAMA_LAYERS]
W4A16 = Suite("MxNxK", {"plain": Variant(partial(four_bit, "w4a16"), _DECODE)})
W4A16_MANY = Suite("MxNxK", {"plain": Variant(partial(four_bit, "w4a16"), _MANY_M)})
MXFP4 = Suite("MxNxK", {"plain": Variant(partial(four_bit, "mxfp4"), _SMALL_M)})
W8A16_MANY = Suite("MxNxK", {"plain": Variant(partial(quantised, "w8a16"), _MANY_M)})
W8A16 = Suite("MxNxK", {"plain": Variant(partial(quantised, "w8a16"), _SMALL_M)})
W8A8 = Suite("MxNxK", {"plain": Variant(partial(quantised, "w8a8"), _LARGE_M)})
FP8 = Suite("MxNxK", {"plain": Variant(partial(quantised, "fp8"), _LARGE_M)})
TWO_FOUR = Suite("MxNxK", {"plain": Variant(two_of_four, [(8192, 8192, 8192), (16, 28672, 4096)])})
BLOCK_SPARSE = Suite("MxNxK", {"quarter": Variant(quarter, [(4096, 8192, 8192), (16, 28672, 4096)])})
