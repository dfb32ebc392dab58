"""A 3 x 3 x 3 submanifold convolution of voxels on surfaces. Every contender is given its neighbours ready-made."""

import torch
import torch.nn.functional as F
from torch import Tensor

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant

SIDE, RADIUS = 128, 40
WINDOW, TAPS, CENTRE = (3, 3, 3), 27, 13


def surfaces(count: int, device: str) -> Tensor:
    """Coordinates in scan order, of as many scenes as it takes. Each has a floor, a ramp and a sphere."""
    z, y, x = torch.meshgrid(*[torch.arange(SIDE, device=device) - SIDE // 2] * 3, indexing="ij")
    sphere = (z * z + y * y + x * x).sqrt().round() == RADIUS
    scene = ((z == -SIDE // 2) | (z == (x + 2 * y) // 4) | sphere).nonzero()
    rows = torch.arange(count, device=device)
    return torch.cat([rows[:, None] // len(scene), scene[rows % len(scene)]], 1).int()


def layer(random: Random, coordinates: Tensor, channels: int, filters: int) -> Case:
    voxels = wl.voxel_map(coordinates, WINDOW)
    count, table = len(coordinates), voxels._neighbours
    hits = [(rows >= 0).nonzero()[:, 0] for rows in table]
    pairs = [(tap, table[tap, to].long(), to) for tap, to in enumerate(hits) if tap != CENTRE and len(to)]
    under = table.T.flatten().long() % (count + 1)  # an absent neighbour is the row of zeros after the last

    def inputs() -> tuple[Tensor, ...]:
        matrices = random(TAPS, channels, filters, std=(TAPS * channels) ** -0.5)
        weight = matrices.view(*WINDOW, channels, filters).permute(4, 3, 0, 1, 2)
        weight = weight.contiguous(memory_format=torch.channels_last_3d)
        return random(count, channels), voxels._table.clone(), weight, matrices

    def ours(features: Tensor, neighbours: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        return wl.sparse_conv3d(features, wl.VoxelMap._of(coordinates, neighbours, count, WINDOW), weight)

    def gather_scatter(features: Tensor, _: Tensor, __: Tensor, matrices: Tensor) -> Tensor:
        out = features @ matrices[CENTRE]
        for tap, source, to in pairs:
            out.index_add_(0, to, features.index_select(0, source) @ matrices[tap])
        return out

    def one_gather(features: Tensor, _: Tensor, __: Tensor, matrices: Tensor) -> Tensor:
        return F.pad(features, (0, 0, 0, 1)).index_select(0, under).view(count, -1) @ matrices.flatten(0, 1)

    return Case(
        inputs=inputs,
        ours=ours,
        peers={"gather_scatter": gather_scatter, "one_gather": one_gather},
        flops=2 * sum(map(len, hits)) * channels * filters,
        elements=count * (channels + filters) + TAPS * channels * filters,
        stock=one_gather,  # which rounds only once
    )


def in_order(random: Random, count: int, channels: int, filters: int) -> Case:
    return layer(random, surfaces(count, random.device), channels, filters)


def shuffled(random: Random, count: int, channels: int, filters: int) -> Case:
    return layer(random, surfaces(count, random.device)[torch.randperm(count, device=random.device)], channels, filters)


_SHAPES = [(100_000, 64, 64)]
SPARSE_CONV3D = Suite("VxCxK", {"in_order": Variant(in_order, _SHAPES), "shuffled": Variant(shuffled, _SHAPES)})
