"""The meaning of `wl.voxel_map` and `wl.sparse_conv3d`, in plain PyTorch. Sites are [n, 4] of batch, z, y and x."""

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom.ops.voxels.window import GRID, Window
from warploom.runtime.checks import first_true
from warploom.runtime.precision import exact_dtype


def _halves(sites: Tensor) -> tuple[Tensor, ...]:
    """Two int64 for each site, which tell it from every other and sort as it does."""
    return sites[:, 1::2].add(sites[:, ::2].long(), alpha=2**32).unbind(1)


def scan_order(sites: Tensor) -> Tensor:
    """The rows, by batch and then z, y and x. Equal sites keep their order."""
    high, low = _halves(sites)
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


def _place(ordered: Tensor, values: Tensor) -> Tensor:
    """Where each value is in `ordered`, or -1."""
    places = torch.searchsorted(ordered, values.contiguous()).clamp_(max=len(ordered) - 1)
    return places.where(ordered[places] == values, -1)


class _Index:
    """Finds rows by site. A site has more bits than searchsorted takes, so each half is replaced by its rank."""

    def __init__(self, sites: Tensor) -> None:
        self.known = [half.unique() for half in _halves(sites)]
        self.keys, self.rows = self._keys(sites).sort()

    def _keys(self, sites: Tensor) -> Tensor:
        high, low = map(_place, self.known, _halves(sites))
        return high << 32 | low  # negative if either is unknown

    def find(self, sites: Tensor) -> Tensor:
        places = _place(self.keys, self._keys(sites))
        return self.rows[places].where(places >= 0, -1).int()


def _strided_outputs(sites: Tensor, shifts: Tensor, stride: Tensor, window: Window) -> Tensor:
    ends, found = sites.new_tensor(window.output_ends), []
    for shift in shifts:
        scaled = sites - shift
        outputs = scaled // stride
        found.append(outputs[((scaled % stride == 0) & (outputs >= 0)).all(1) & (outputs[:, 1:] < ends).all(1)])
    outputs = torch.cat(found)
    outputs = outputs[scan_order(outputs)]
    return outputs[outputs.diff(dim=0, prepend=outputs[:1] - 1).any(1)]


def voxel_map(coordinates: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The outputs' sites [m, 4], and the input's row or -1 under each tap of each, int32 [taps, m]."""
    check_sites(coordinates, window)
    sites = coordinates.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    taps = torch.cartesian_prod(*(torch.arange(size, device=sites.device) for size in (1, *window.size)))
    shifts, stride = taps - sites.new_tensor([0, *window.padding]), sites.new_tensor([1, *window.stride])
    outputs, index = _strided_outputs(sites, shifts, stride, window) if window.strided else sites, _Index(sites)
    return outputs, torch.stack([index.find(outputs * stride + shift) for shift in shifts])


def sparse_conv3d(features: Tensor, neighbours: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype, absent = exact_dtype(features.dtype), len(features)
    padded = F.pad(features.to(dtype), (0, 0, 0, 1))
    total = padded.new_zeros(neighbours.shape[1], len(weight))
    for rows, matrix in zip(neighbours, weight.flatten(2).to(dtype).unbind(2), strict=True):
        total = total.addmm(padded[rows.where((rows >= 0) & (rows < absent), absent)], matrix.T)
    return (total if bias is None else total + bias).to(features.dtype)
