"""A map by brute force, and a sparse convolution as dense conv3d."""

import math
from itertools import product

import torch
import torch.nn.functional as F
from traps import assert_accurate, fenced, poisoned

import warploom as wl


def triple(value):
    return (value,) * 3 if isinstance(value, int) else tuple(value)


def geometry(kernel_size, stride=1, padding=None):
    size = triple(kernel_size)
    return size, triple(stride), tuple((k - 1) // 2 for k in size) if padding is None else triple(padding)


def cloud(device, count, shape=(9, 10, 11), batch=2):
    """Distinct sites in no order."""
    cells = torch.randperm(batch * math.prod(shape))[:count]
    return torch.stack(torch.unravel_index(cells, (batch, *shape)), 1).to(device)


def layer(device, count=300, channels=64, filters=64, kernel_size=3, dtype=torch.bfloat16):
    """Features, weight and bias."""
    size, place = triple(kernel_size), {"dtype": dtype, "device": device}
    weight = fenced(filters, *size, channels, scale=max(1, channels * math.prod(size)) ** -0.5, **place)
    return fenced(count, channels, **place), weight.permute(0, 4, 1, 2, 3), fenced(filters, **place)


def brute_map(sites, kernel_size, shape=None, **options):
    """The outputs, and for each tap the row under it in each output, as lists."""
    size, stride, padding = geometry(kernel_size, **options)

    def windows_over(axis, at):
        k, s, p = size[axis], stride[axis], padding[axis]
        starts = range(max(-p, at - k + 1), at + 1)
        return [(i + p) // s for i in starts if (i + p) % s == 0 and (not shape or i + k <= triple(shape)[axis] + p)]

    rows = {tuple(site): row for row, site in enumerate(sites)}
    outputs = list(rows)
    if stride != (1, 1, 1):
        outputs = sorted({(b, *o) for b, *at in rows for o in product(*map(windows_over, range(3), at))})
    corners = [(b, *(i * s - p for i, s, p in zip(at, stride, padding, strict=True))) for b, *at in outputs]
    taps = product(*map(range, size))
    return list(map(list, outputs)), [
        [rows.get((b, z + d, y + h, x + w), -1) for b, z, y, x in corners] for d, h, w in taps
    ]


def check_map(coordinates, kernel_size, **options):
    before, given = wl.stats(), coordinates.tolist()
    voxels = wl.voxel_map(coordinates, kernel_size, **options)
    assert (voxels.coordinates.tolist(), voxels._neighbours.tolist()) == brute_map(given, kernel_size, **options)
    assert (voxels.coordinates.dtype, voxels.coordinates.device) == (coordinates.dtype, coordinates.device)
    assert coordinates.tolist() == given and wl.stats().fallbacks == before.fallbacks
    assert (wl.stats().launches > before.launches) == (coordinates.is_cuda and bool(given))
    return voxels


def dense(coordinates, features, weight, bias, shape=None, **options):
    """conv3d of the whole grid, as [batch, z, y, x, K]. It runs on the CPU, which spares the GPU cuDNN's start."""
    size, stride, padding = geometry(weight.shape[2:], **options)
    batch, *extents = (coordinates.amax(0) + 1).tolist()
    if not shape or stride == (1, 1, 1):
        shape = [extent + k for extent, k in zip(extents, size, strict=True)]
    grid = torch.zeros(batch, *triple(shape), features.shape[1], dtype=weight.dtype)
    grid[coordinates.cpu().unbind(1)] = features.cpu()
    bias = None if bias is None else bias.cpu().to(weight.dtype)
    return F.conv3d(grid.movedim(-1, 1), weight.cpu(), bias, stride, padding).movedim(1, -1)


def check_conv(coordinates, features, weight, bias=None, **options):
    """Calls wl.sparse_conv3d into poisoned memory, and checks the result, that a kernel made it, and a rerun."""
    voxels = wl.voxel_map(coordinates, weight.shape[2:], **options)
    exact = dense(coordinates, features.double(), weight.double(), bias, **options)[voxels.coordinates.cpu().unbind(1)]
    before = wl.stats()
    with poisoned():
        got = wl.sparse_conv3d(features, voxels, weight, bias)
    assert_accurate(got.cpu(), exact.to(got.dtype), exact)  # as if PyTorch's only error were its last rounding
    assert got.dtype == features.dtype and got.is_contiguous()
    assert wl.stats().fallbacks == before.fallbacks and (wl.stats().launches > before.launches) == got.is_cuda
    assert torch.equal(wl.sparse_conv3d(features, voxels, weight, bias), got)
    return voxels, got
