"""Lists of sites, [n, 4] of batch, z, y and x: their order, and what may be wrong with a caller's."""

import torch
from torch import Tensor

from warploom.ops.voxels.window import GRID, Window
from warploom.runtime.checks import first_true


def halves(sites: Tensor) -> tuple[Tensor, ...]:
    """Two int64 for each site, which tell it from every other and sort as it does."""
    return sites[:, 1::2].add(sites[:, ::2].long(), alpha=2**32).unbind(1)


def scan_order(sites: Tensor) -> Tensor:
    """The rows, by batch and then z, y and x. Equal sites keep their order."""
    high, low = halves(sites)
    order = low.argsort(stable=True)
    return order[high[order].argsort(stable=True)]


def check_sites(coordinates: Tensor, window: Window) -> None:
    """Names the first row that is off the grid, or else the first that repeats another."""
    ends = torch.tensor([GRID, *window.input_ends], device=coordinates.device)
    if outside := first_true((coordinates < 0) | (coordinates >= ends)):
        row, axis = outside
        site = coordinates[row].tolist()
        if site[axis] < 0:
            fault = "negative"
        elif axis and window.shape:
            fault = f"outside shape {list(window.shape)}"
        else:
            fault = f"above the limit of {GRID - 1}"
        raise ValueError(f"coordinates row {row} is {site}, whose {('batch', 'z', 'y', 'x')[axis]} is {fault}")
    order = scan_order(coordinates)
    repeats = (coordinates[order[1:]] == coordinates[order[:-1]]).all(1)
    if repeats.any():
        later, earlier = order[1:][repeats], order[:-1][repeats]
        row, first = int(later.min()), int(earlier[later.argmin()])
        raise ValueError(f"coordinates row {row} is {coordinates[row].tolist()}, a duplicate of row {first}")
