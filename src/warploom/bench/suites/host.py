"""Host time of a warm eager call against F.linear's, with one weight and a new activation for every call."""

from dataclasses import replace

import torch.nn.functional as F

from warploom.bench.suite import Case, Random, Suite, Variant
from warploom.bench.suites.gemm import plain


def call(random: Random, m: int, n: int, k: int) -> Case:
    weight, bias = random(n, k, std=k**-0.5), random(n)
    return replace(plain(random, m, n, k), inputs=lambda: (random(m, k), weight, bias), peers={"F.linear": F.linear})


SUITE = Suite("MxNxK", {"bias": Variant(call, [(1, 1024, 1024), (16, 4096, 1024), (512, 1024, 1024)])}, method="host")
