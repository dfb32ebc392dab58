"""Plain GEMMs, against cuBLAS."""

from dataclasses import replace

import torch.nn.functional as F

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant

# N and K of Llama 3 8B's four GEMMs: q, k and v; the attention's output; gate and up; down.
LLAMA_LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))


def plain(random: Random, m: int, n: int, k: int) -> Case:
    return Case(
        inputs=lambda: (random(m, k), random(n, k, std=k**-0.5)),
        ours=wl.linear,
        peers={"cublas": F.linear},
        flops=2 * m * n * k,
        elements=m * k + n * k + m * n,
    )


def warm_call(random: Random, m: int, n: int, k: int) -> Case:
    """One weight, and a new activation for every call."""
    weight, bias = random(n, k, std=k**-0.5), random(n)
    return replace(plain(random, m, n, k), inputs=lambda: (random(m, k), weight, bias), peers={"F.linear": F.linear})


_SQUARES = [(size, size, size) for size in (2048, 4096, 8192, 16384)]
_LARGE_M = [(m, *layer) for m in (128, 512, 4096) for layer in LLAMA_LAYERS]
_SMALL_M = [(m, *layer) for m in (1, 16) for layer in (*LLAMA_LAYERS, (2048, 2048))]
GEMM = Suite("MxNxK", {"plain": Variant(plain, _SQUARES + _LARGE_M)})
GEMM_DECODE = Suite("MxNxK", {"plain": Variant(plain, _SMALL_M)})
HOST = Suite("MxNxK", {"bias": Variant(warm_call, [(1, 1024, 1024), (16, 4096, 1024), (512, 1024, 1024)])}, "host")
