"""Plain GEMMs with small M, where reading the weight is the whole cost, against cuBLAS."""

from warploom.bench.suite import Suite, Variant
from warploom.bench.suites.gemm import LLAMA_LAYERS, plain

_SHAPES = [(m, *layer) for m in (1, 16) for layer in (*LLAMA_LAYERS, (2048, 2048))]
SUITE = Suite("MxNxK", {"plain": Variant(plain, _SHAPES)})
