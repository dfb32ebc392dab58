"""What a compiler fuses: a GEMM with what surrounds it, and a norm. Against eager PyTorch, Inductor and cuBLASLt."""

import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from warploom.bench import Refusal
from warploom.bench.suite import Case, Random, Suite, Variant, inductor
from warploom.torch_private import aten

EPS = 1e-5


def relu_scale(random: Random, m: int, n: int, k: int) -> Case:
    def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return 0.5 * F.linear(x, weight, bias).relu()

    def cublaslt(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # In the peer's favour, it is timed as if the bias had been scaled ahead of time: its epilogue has no scale.
        return aten.addmm_activation(bias, x, weight.T, alpha=0.5)

    return Case(
        inputs=lambda: (random(m, k), random(n, k, std=k**-0.5), random(n)),
        ours=lambda x, weight, bias: wl.linear(x, weight, bias, activation="relu", scale=0.5),
        peers={"eager": stock, "inductor": inductor(stock), "cublaslt": cublaslt},
        flops=2 * m * n * k,
        elements=m * k + n * k + m * n,
    )


def residual(random: Random, m: int, n: int, k: int) -> Case:
    def stock(x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        return skip + F.linear(x, weight, bias)

    return Case(
        inputs=lambda: (random(m, k), random(n, k, std=k**-0.5), random(n), random(m, n)),
        ours=lambda x, weight, bias, skip: wl.linear(x, weight, bias, residual=skip),
        peers={"eager": stock, "inductor": inductor(stock)},
        flops=2 * m * n * k,
        elements=m * k + n * k + 2 * m * n,
    )


def layer_norm_gelu(random: Random, m: int, n: int, k: int) -> Case:
    def stock(x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return F.gelu(F.linear(F.layer_norm(x, (k,), gain, shift, EPS), weight, bias))

    def ours(x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return wl.linear(x, weight, bias, norm=wl.Norm.layer(gain, shift, EPS), activation="gelu")

    return Case(
        inputs=lambda: (random(m, k, mean=1, std=3), random(n, k, std=k**-0.5), random(n), random(k), random(k)),
        ours=ours,
        peers={"eager": stock, "inductor": inductor(stock)},
        flops=2 * m * n * k,
        elements=m * k + n * k + m * n,
    )


def rms_swiglu(random: Random, m: int, n: int, k: int) -> Case:
    if n % 2:
        raise Refusal(f"rms_swiglu halves N into gate and up, so N must be even, not {n}")

    def stock(x: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
        both = F.linear(F.rms_norm(x, (k,), gain, EPS), weight)
        return F.silu(both[:, : n // 2]) * both[:, n // 2 :]

    return Case(
        inputs=lambda: (random(m, k, std=3), random(n, k, std=k**-0.5), random(k)),
        ours=lambda x, weight, gain: wl.linear(x, weight, norm=wl.Norm.rms(gain, EPS), activation="silu", gated=True),
        peers={"eager": stock, "inductor": inductor(stock)},
        flops=2 * m * n * k,
        elements=m * k + n * k + m * n // 2,
    )


FUSED = Suite(
    "MxNxK",
    {
        "relu_scale": Variant(relu_scale, [(8192, 4096, 1024)]),
        "residual": Variant(residual, [(8192, 1024, 1024)]),
        "layer_norm_gelu": Variant(layer_norm_gelu, [(16, 4096, 1024), (8192, 3072, 768)]),
        "rms_swiglu": Variant(rms_swiglu, [(1, 16384, 2048), (4096, 28672, 4096)]),
    },
)


def rms_norm(random: Random, m: int, k: int) -> Case:
    def stock(x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, (k,), gain, EPS)

    return Case(
        inputs=lambda: (random(m, k), random(k)),
        ours=lambda x, gain: wl.Norm.rms(gain, EPS)(x),
        peers={"eager": stock, "inductor": inductor(stock)},
        flops=0,
        elements=2 * m * k + k,
    )


def layer_norm(random: Random, m: int, k: int) -> Case:
    def stock(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x, (k,), gain, shift, EPS)

    return Case(
        inputs=lambda: (random(m, k, mean=1), random(k), random(k)),
        ours=lambda x, gain, shift: wl.Norm.layer(gain, shift, EPS)(x),
        peers={"eager": stock, "inductor": inductor(stock)},
        flops=0,
        elements=2 * m * k + 2 * k,
    )


NORM = Suite(
    "MxK",
    {"rms": Variant(rms_norm, [(16, 4096), (8192, 4096)]), "layer": Variant(layer_norm, [(128, 768), (16384, 768)])},
)
