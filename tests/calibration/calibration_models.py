"""Small networks in the styles that wl.calibrate meets, and the measure of its error."""

import torch
import torch.nn.functional as F
from torch import nn


def unit(channels, filters, size=3, stride=1):
    return nn.Sequential(nn.Conv2d(channels, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters))


class Block(nn.Module):
    """As torchvision and timm write it, in place."""

    def __init__(self, channels, filters, stride=1):
        super().__init__()
        self.first, self.second = unit(channels, filters, 3, stride), unit(filters, filters, 1)
        self.shortcut = unit(channels, filters, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.second(self.first(x).relu_())
        out += self.shortcut(x)
        return out.relu_()


class ResNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem, self.head = unit(3, width), nn.Linear(2 * width, 10)
        self.blocks = nn.Sequential(Block(width, width), Block(width, 2 * width, 2), Block(2 * width, 2 * width))

    def forward(self, x):
        x = self.blocks(F.max_pool2d(self.stem(x).relu_(), 3, 2, 1))
        return self.head(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))


class Custom(nn.Module):
    """Two convolutions, and a forward that is a function of the module and its arguments."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 1), function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def ready(make, *args):
    """In eval mode, with batch norms that are not the identity, which would hide a wrong fold."""
    torch.manual_seed(0)
    model = make(*args).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 2)
            module.running_var.uniform_(0.2, 1)
            module.bias.normal_(0, 0.2)
            module.running_mean.normal_(0, 0.2)
    return model


def images(count=8, channels=3, height=16, width=None, seed=1):
    return torch.randn(count, channels, height, width or height, generator=torch.Generator().manual_seed(seed))


def error(found, exact):
    assert found.shape == exact.shape
    return float((found.cpu().float() - exact.cpu()).norm() / exact.norm())


def left(calibrated):
    return {row["name"]: row["reason"] for row in calibrated.report.as_dict()["unquantized"]}
