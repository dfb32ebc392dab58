"""A weight that keeps a random quarter of its 128 x 128 blocks, against cuBLAS on the dense weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant
from warploom.bench.suites.w8a16 import from_parts
from warploom.formats.api import unwrap
from warploom.runtime.integers import ceil_div

BLOCK, ONE_IN = 128, 4


def packed(dense: Tensor, pattern: str | tuple[int, int]) -> tuple[Tensor, ...]:
    return unwrap(wl.sparsify(dense, pattern)).parts


def quarter(random: Random, m: int, n: int, k: int) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        down, across = ceil_div(n, BLOCK), ceil_div(k, BLOCK)
        keep = torch.randperm(down * across, device=random.device).view(down, 1, across, 1) % ONE_IN == 0
        dense = (random(down, BLOCK, across, BLOCK, std=k**-0.5) * keep).view(down * BLOCK, -1)[:n, :k].contiguous()
        return random(m, k), dense, *packed(dense, (BLOCK, BLOCK))

    return Case(
        inputs=inputs,
        ours=from_parts("blocks"),
        peers={"cublas": lambda x, dense, *_: F.linear(x, dense)},
        flops=2 * m * n * k // ONE_IN,
        elements=m * k + n * k // ONE_IN + m * n,
    )


SUITE = Suite("MxNxK", {"quarter": Variant(quarter, [(4096, 8192, 8192), (16, 28672, 4096)])})
