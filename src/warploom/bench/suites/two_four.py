"""A 2:4 weight, against cuBLAS on the dense weight and cuSPARSELt. FLOP/s count the zeros too, as NVIDIA's do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom.bench.suite import Case, Random, Suite, Variant
from warploom.bench.suites.block_sparse import packed
from warploom.bench.suites.w8a16 import from_parts
from warploom.bench.timing import Function
from warploom.runtime.integers import ceil_div
from warploom.torch_private import baselines


def pruned(random: Random, m: int, n: int, k: int) -> Case:
    peers: dict[str, Function] = {"cublas": lambda x, dense, *_: F.linear(x, dense)}
    if random.device == "cuda" and torch.backends.cusparselt.is_available() and m % 8 == n % 32 == k % 64 == 0:
        peers["cusparselt"] = lambda x, *weights: baselines.cslt_sparse_mm(weights[-1], x.T)  # its result is transposed

    def inputs() -> tuple[Tensor, ...]:
        fours = random(n, ceil_div(k, 4), 4, std=k**-0.5)
        smallest = fours.abs().topk(2, largest=False).indices
        dense = fours.scatter_(-1, smallest, 0).flatten(1)[:, :k].contiguous()
        compressed = baselines.cslt_compress(dense) if "cusparselt" in peers else dense[:0]
        return random(m, k), dense, *packed(dense, "2:4"), compressed

    ours = from_parts("2:4")
    return Case(
        inputs=inputs,
        ours=lambda *tensors: ours(*tensors[:-1]),
        peers=peers,
        flops=2 * m * n * k,
        elements=m * k + n * k * 9 // 16 + m * n,
    )


SUITE = Suite("MxNxK", {"plain": Variant(pruned, [(8192, 8192, 8192), (16, 28672, 4096)])})
