"""Four-bit values in the order in which the GEMM's lanes read them. Weight files keep it, so it must never change.

A strip is 16 rows, and a unit is 64 columns of one: 32 lanes of four 32-bit words. In lane 4p + c, nibble i of word j
is row 2p + i % 2, column 16j + 8 (i // 2 % 2) + 2c + i // 4. A group's scale or zero point lies at 16 * group + row.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

STRIP, UNIT = 16, 64
UNIT_BYTES = STRIP * UNIT // 2
LARGEST = 15
IN_A_WORD = 8


def _split(pairs: Tensor, axis: int) -> Tensor:
    return torch.stack((pairs & LARGEST, pairs >> 4), axis)


def split_words(words: Tensor) -> Tensor:
    """int32 [..., W] as uint8 [..., 8 W], the lowest nibble first."""
    pairs = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    return _split(pairs, -1).flatten(-2)


def _shuffle(units: Tensor, sizes: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """Permutes the axes of each unit. A CPU gathers eight times as quickly as it copies along such short axes."""
    sources = torch.arange(UNIT_BYTES, device=units.device).view(sizes).permute(axes).flatten()
    return units.gather(-1, sources.expand(units.shape))


def _strips(rows: Tensor) -> Tensor:
    missing = -len(rows) % STRIP
    return (pad(rows, (0, 0, 0, missing)) if missing else rows).unflatten(0, (-1, STRIP))


def pack_values(values: Tensor) -> Tensor:
    """uint8 [N, K] of whole units as [strips, bytes]."""
    strips = _strips(values)
    pairs = strips[:, 0::2].add(strips[:, 1::2], alpha=LARGEST + 1)
    units = pairs.unflatten(-1, (-1, UNIT)).transpose(1, 2).flatten(2)
    return _shuffle(units, (8, 4, 2, 4, 2), (0, 3, 1, 4, 2)).flatten(1)


def unpack_values(data: Tensor) -> Tensor:
    """[..., strips, bytes] as [..., N, K], with their padding."""
    units = _shuffle(data.unflatten(-1, (-1, UNIT_BYTES)), (8, 4, 4, 2, 2), (0, 2, 4, 1, 3))
    return _split(units.unflatten(-1, (-1, UNIT)).transpose(-3, -2).flatten(-2), -2).flatten(-4, -2)


def pack_groups(groups: Tensor) -> Tensor:
    """Scales or zero points [N, G] as [strips, 16 G]."""
    return _strips(groups).mT.flatten(1)


def unpack_groups(stored: Tensor) -> Tensor:
    return stored.unflatten(-1, (-1, STRIP)).mT.flatten(-3, -2)
