"""ResNet-50's convolutions with a bias and ReLU, channels-last, against cuDNN's fused form and eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant
from warploom.bench.timing import Function


def with_relu(random: Random, batch: int, channels: int, size: int, filters: int, window: int, stride: int) -> Case:
    padding, depth = window // 2, channels * window**2
    pixels = batch * ((size + 2 * padding - window) // stride + 1) ** 2

    def inputs() -> tuple[Tensor, ...]:
        x, weight = random(batch, size, size, channels), random(filters, window, window, channels, std=depth**-0.5)
        return x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), random(filters)

    def fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.cudnn_convolution_relu(x, weight, bias, (stride, stride), (padding, padding), (1, 1), 1)

    peers: dict[str, Function] = {"eager": lambda x, weight, bias: F.conv2d(x, weight, bias, stride, padding).relu_()}
    if random.device == "cuda":
        peers["cudnn fused"] = fused
    return Case(
        inputs=inputs,
        ours=lambda x, weight, bias: wl.conv2d(x, weight, bias, stride, padding, activation="relu"),
        peers=peers,
        flops=2 * pixels * depth * filters,
        elements=batch * size**2 * channels + (pixels + depth) * filters,
    )


_SHAPES = [(64, 64, 56, 64, 3, 1), (64, 128, 28, 128, 3, 1), (64, 256, 14, 256, 3, 1), (64, 512, 7, 512, 3, 1),
           (64, 128, 56, 128, 3, 2), (64, 64, 56, 256, 1, 1), (64, 3, 224, 64, 7, 2)]  # fmt: skip
CONV = Suite("BxCxSIZExKxWINDOWxSTRIDE", {"relu": Variant(with_relu, _SHAPES)})
