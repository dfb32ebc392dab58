"""The stored form of a 2:4 weight, whose rows are padded with zeros to whole chunks.

data: [N, padded K / 2], the two kept values of each four, in order.
metadata: int16 [chunks, N, 8]. Each nibble, from the lowest, has the places of two kept values: i0 | i1 << 2, i0 < i1.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.formats.pieces import first_true, pieces, refuse
from warploom.runtime.integers import ceil_div

CHUNK = 128
SIDES = ("metadata",)
# For each set of non-zero places, as bits: the two to keep, with zeros making up the number.
_KEPT = [sorted(sorted(range(4), key=lambda place: -(bits >> place & 1))[:2]) for bits in range(16)]


def _chunks(columns: int) -> int:
    return ceil_div(columns, CHUNK)


def shapes(shape: Sequence[int], data: Tensor) -> list[tuple[int, ...]]:
    rows, columns = shape
    return [(rows, _chunks(columns) * CHUNK // 2), (_chunks(columns), rows, CHUNK // 16)]


def pack(weight: Tensor, read: Callable[[slice], Tensor]) -> tuple[Tensor, ...]:
    values, nibbles = shapes(weight.shape, weight)
    data = torch.empty(values, dtype=weight.dtype, device=weight.device)
    metadata = data.new_empty(nibbles, dtype=torch.int16)
    table = torch.tensor(_KEPT, device=weight.device)
    for (rows,) in () if weight.is_meta or not data.numel() else pieces(weight.shape):
        fours = pad(read(rows), (0, -weight.shape[1] % CHUNK)).contiguous().unflatten(1, (-1, 4))
        used = (fours != 0).int()
        if crowded := first_true(used.sum(-1) > 2):
            row, column = rows.start + crowded[0], 4 * crowded[1]
            raise ValueError(
                f"weight is not 2:4: weight[{row}, {column}:{column + 4}] has {int(used[*crowded].sum())} non-zeros,"
                " and sparsify prunes nothing"
            )
        places = table[used[..., 0] | used[..., 1] << 1 | used[..., 2] << 2 | used[..., 3] << 3]
        data[rows] = fours.gather(-1, places).flatten(1)
        a, b, c, d = places.to(torch.uint8).view(len(places), -1, 4).unbind(-1)
        metadata[:, rows] = (a | b << 2 | c << 4 | d << 6).view(torch.int16).unflatten(1, (-1, 8)).transpose(0, 1)
    return data, metadata


def _places(metadata: Tensor) -> Tensor:
    """[..., 8] to [..., 8, 4, 2]"""
    return (metadata[..., None] >> torch.arange(0, 16, 2, dtype=torch.int16, device=metadata.device) & 3).unflatten(
        -1, (4, 2)
    )


def unpack(shape: Sequence[int], data: Tensor, metadata: Tensor) -> Tensor:
    dense = data.new_empty(shape)
    for (rows,) in () if data.is_meta or not data.numel() else pieces(shape):
        places = _places(metadata[:, rows].transpose(0, 1)).flatten(1, -2).long()
        fours = data.new_zeros(*places.shape[:2], 4).scatter_(-1, places, data[rows].unflatten(1, (-1, 2)))
        dense[rows] = fours.flatten(1)[:, : shape[1]]
    return dense


def check_indices(shape: Sequence[int], data: Tensor, metadata: Tensor) -> None:
    if metadata.dtype is not torch.int16:
        raise ValueError(f"metadata has dtype {metadata.dtype}, but must be torch.int16")
    refuse("metadata", metadata, lambda piece: (_places(piece).diff() <= 0).flatten(-2).any(-1), "which is not 2:4")
