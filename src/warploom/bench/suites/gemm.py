"""Plain GEMMs with large M, against cuBLAS."""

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


_SQUARES = [(size, size, size) for size in (2048, 4096, 8192, 16384)]
_LAYERS = [(m, *layer) for m in (128, 512, 4096) for layer in LLAMA_LAYERS]
SUITE = Suite("MxNxK", {"plain": Variant(plain, _SQUARES + _LAYERS)})
