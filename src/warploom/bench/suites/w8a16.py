"""INT8 weights at small M, where reading the weight is the whole cost, against cuBLAS on the 16-bit weight."""

from collections.abc import Callable, Mapping

import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant
from warploom.bench.suites.gemm import LLAMA_LAYERS
from warploom.bench.timing import Function
from warploom.formats.packed import PackedWeight
from warploom.formats.quantized import quantize_rows
from warploom.formats.registry import FORMATS


def from_parts(name: str) -> Function:
    """A case's inputs are all tensors: x, the dense weight, and the parts of ours."""
    return lambda x, dense, *parts: wl.linear(x, PackedWeight(FORMATS[name], parts, dense.shape))


def quantised(scheme: str, peers: Callable[[Random, int, int, int], Mapping[str, Function]]) -> Callable[..., Case]:
    """Every contender takes 16-bit x and gives a 16-bit result, so quantising x is timed too."""

    def build(random: Random, m: int, n: int, k: int) -> Case:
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
            ours=from_parts(scheme),
            peers={"cublas": lambda x, dense, *_: F.linear(x, dense), **peers(random, m, n, k)},
            flops=2 * m * n * k,
            elements=m * k + n * k // 2 + m * n,
            stock=dequantised,
        )

    return build


_SHAPES = [(m, *layer) for m in (1, 16) for layer in LLAMA_LAYERS[2:]]
SUITE = Suite("MxNxK", {"plain": Variant(quantised("w8a16", lambda *_: {}), _SHAPES)})
