"""INT8 weights and activations, against cuBLAS on the 16-bit weight and Inductor around torch._int_mm."""

import torch
from torch import Tensor

from warploom.bench.suite import Random, Suite, Variant, inductor
from warploom.bench.suites.w8a16 import quantised
from warploom.bench.timing import Function
from warploom.torch_private import baselines

SHAPES = (32, 4096, 14336), (4096, 4096, 4096), (8192, 8192, 8192)


def _int_mm(x: Tensor, _: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    steps = x.abs().amax(1, keepdim=True).float() / 127
    return (baselines.int_mm((x / steps).round().to(torch.int8), data.T) * steps * scales).to(x.dtype)


def _peers(random: Random, m: int, n: int, k: int) -> dict[str, Function]:
    return {"inductor": inductor(_int_mm)} if m > 16 and n % 8 == k % 16 == 0 else {}  # it refuses other shapes


SUITE = Suite("MxNxK", {"plain": Variant(quantised("w8a8", _peers), SHAPES)})
