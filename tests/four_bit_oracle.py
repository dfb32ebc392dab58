"""Four-bit checkpoints of every kind, beside the fp64 weights that they stand for."""

from typing import NamedTuple

import torch

import warploom as wl

MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


class Kind(NamedTuple):
    group: int
    scales: torch.dtype = torch.bfloat16
    zeros: bool = True
    order: str | None = None  # groups of the usual sizes that are "shuffled", or "ragged" ones of any


KINDS = {
    "int4": Kind(128),
    "int4_symmetric": Kind(128, torch.half, zeros=False),
    "int4_64": Kind(64, torch.float32),
    "int4_64_symmetric": Kind(64, zeros=False),
    "int4_32": Kind(32, torch.half),
    "int4_32_symmetric": Kind(32, torch.float32, zeros=False),
    "int4_row": Kind(-1),
    "int4_ordered": Kind(128, order="shuffled"),
    "int4_ragged": Kind(32, torch.half, order="ragged"),
    "mxfp4": Kind(32, torch.uint8, zeros=False),
    "mxfp4_ragged": Kind(32, torch.uint8, zeros=False, order="ragged"),
}


def four_bit(kind, shape, device, exponents=None):
    """All 16 values and zero points occur, and neighbouring scales differ, so that one from the wrong place shows.

    exponents: the range of the scales', whose every bit then counts. Without it, 16 bits hold each weight exactly.
    """
    (group, dtype, has_zeros, order), (*experts, _, k) = KINDS[kind], shape
    size = group if group > 0 else max(1, k)
    groups = *shape[:-1], -(-k // size)
    g_idx = torch.arange(k, device=device).expand(*experts, k) // size
    if order == "shuffled":
        g_idx = g_idx.gather(-1, torch.rand(g_idx.shape, device=device).argsort())
    if order == "ragged":
        g_idx = (torch.rand(g_idx.shape, device=device) ** 2 * groups[-1]).long()

    def each_column(tensor):
        return tensor.double().gather(-1, g_idx[..., None, :].expand(shape))

    data = torch.randint(16, shape, dtype=torch.uint8, device=device)
    zeros = torch.randint(16, groups, device=device) if has_zeros else None
    usual = -k.bit_length() // 2 - (2 if dtype is torch.uint8 else 4)
    powers = torch.randint(*exponents or (usual, usual + 3), groups, device=device)
    if dtype is torch.uint8:
        scales = (powers + 127).clamp(min=0).to(dtype)
        table = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], dtype=torch.float64, device=device)
        dense = table[data.long()] * each_column(scales.view(torch.float8_e8m0fnu).float())
    else:
        signs = torch.randint(2, groups, device=device) * 2 - 1  # AutoRound writes negative scales
        fractions = torch.rand(groups, device=device) if exponents else torch.randint(8, groups, device=device) / 8
        scales = (signs * (1 + fractions) * powers.double().exp2()).to(dtype)
        dense = (data.double() - (each_column(zeros) if has_zeros else 8)) * each_column(scales)
    scheme = "mxfp4" if dtype is torch.uint8 else "w4a16"
    return wl.QuantizedWeight(data, scales, scheme, group=group, zeros=zeros, g_idx=g_idx if order else None), dense
