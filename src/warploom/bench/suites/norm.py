"""Stand-alone norms, against eager PyTorch and Inductor."""

import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant, inductor

EPS = 1e-5


def rms(random: Random, m: int, k: int) -> Case:
    def stock(x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, (k,), gain, EPS)

    return Case(
        inputs=lambda: (random(m, k), random(k)),
        ours=lambda x, gain: wl.Norm.rms(gain, EPS)(x),
        peers={"eager": stock, "inductor": inductor(stock)},
        flops=0,
        elements=2 * m * k + k,
    )


def layer(random: Random, m: int, k: int) -> Case:
    def stock(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x, (k,), gain, shift, EPS)

    return Case(
        inputs=lambda: (random(m, k, mean=1), random(k), random(k)),
        ours=lambda x, gain, shift: wl.Norm.layer(gain, shift, EPS)(x),
        peers={"eager": stock, "inductor": inductor(stock)},
        flops=0,
        elements=2 * m * k + 2 * k,
    )


SUITE = Suite(
    "MxK", {"rms": Variant(rms, [(16, 4096), (8192, 4096)]), "layer": Variant(layer, [(128, 768), (16384, 768)])}
)
