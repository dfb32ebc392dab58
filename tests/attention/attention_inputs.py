"""Inputs that expose stray reads: whatever a call must not use holds NaN, or an index far outside."""

import math
from itertools import accumulate

import pytest
import torch
from traps import surrounded

import warploom as wl

HALF, BF = torch.float16, torch.bfloat16
FAR = 2**31 - 1
# Every class of head size, ratio and page size, in few enough kernels: (dim, ratio, page size, dtype).
GEOMETRIES = [
    (32, 1, 4, HALF),
    (40, 3, 24, BF),
    (64, 71, 16, BF),
    (72, 5, 1, HALF),
    (80, 4, 8, BF),
    (96, 16, 256, HALF),
    (128, 7, 16, BF),
    (136, 1, 24, BF),
    (192, 8, 8, HALF),
    (256, 4, 16, BF),
]
EACH_GEOMETRY = pytest.mark.parametrize(("dim", "ratio", "page_size", "dtype"), GEOMETRIES, ids=str)
LAYOUTS = {
    "dense": {},
    "heads swapped": {"swap": (-3, -2)},
    "slice": {"pad": 8, "grow": 3},
    "misaligned": {"shift": 1},
    "odd rows": {"pad": 1},
    "transposed": {"swap": (-2, -1)},
    "stepped": {"step": 2},
}


def place(values, layout="dense"):
    """The same values in another layout."""
    return _place(values, **LAYOUTS[layout])


def _place(values, swap=(0, 0), pad=0, grow=0, shift=0, step=1):
    values = values.transpose(*swap)
    *outer, width = values.shape
    whole = [size + grow for size in outer] + [width * step + pad]
    view = surrounded(whole, math.nan if values.is_floating_point() else FAR, values.dtype, values.device, shift)
    return view[(*map(slice, outer), slice(0, width * step, step))].copy_(values).transpose(*swap)


def normal(device, *shape, dtype=BF, scale=1.0):
    return place((torch.randn(shape, device=device) * scale).to(dtype))


def indices(device, values, dtype=torch.int32):
    return place(torch.as_tensor(values, dtype=dtype).to(device))


def dense(device, queries, keys, *, batch=2, kv_heads=2, ratio=2, dim=64, value_dim=None, dtype=BF):
    """q, k and v. The scores are spread widely, so that a single key matters."""
    q = normal(device, batch, kv_heads * ratio, queries, dim, dtype=dtype, scale=2)
    return q, *(normal(device, batch, kv_heads, keys, width, dtype=dtype) for width in (dim, value_dim or dim))


def random_ranges(device, batch, queries, keys, dtype=torch.int32):
    """In no order. Some are empty or reversed, and some overhang the keys."""
    first = torch.randint(-keys // 4, keys + 3, (batch, queries))
    return indices(device, torch.stack((first, first + torch.randint(-3, keys // 2 + 2, first.shape)), -1), dtype)


def rope(device, positions, rotated, *, dtype=torch.float32, interleaved=False):
    angles = torch.rand(positions, rotated // 2, device=device) * 2 * math.pi
    return wl.Rope(place(angles.cos().to(dtype)), place(angles.sin().to(dtype)), interleaved=interleaved)


def rms_pair(device, dim, dtype=BF):
    return tuple(wl.Norm.rms(normal(device, dim, dtype=dtype), eps) for eps in (1e-6, 0.25))


def paged(device, lengths, counts=None, *, kv_heads=2, ratio=2, dim=64, dtype=BF, page_size=16, append=False,
          window=None, padding=(0, 0), index=torch.int32, spare_columns=1, value_dim=None, latent=False):  # fmt: skip
    """The arguments of wl.paged_attention, with shuffled pages.

    counts: each sequence's tokens, for a packed batch. padding: tokens before and after those.
    """
    needed = [-(-max(length, 0) // page_size) for length in lengths]
    poisoned, *order = torch.randperm(sum(needed) + 2).tolist()
    table = torch.full((len(lengths), max(needed, default=0) + spare_columns), poisoned)
    table[1::2] = FAR
    live = torch.zeros(len(order) + 1, page_size, dtype=torch.bool)
    for row, length, count, end in zip(table, lengths, counts or [1] * len(lengths), accumulate(needed), strict=False):
        if length > 0 and count:
            first = 0 if window is None else max(0, length - count + 1 - window)
            own = torch.tensor(order[end - -(-length // page_size) : end])
            row[first // page_size : len(own)] = own[first // page_size :]
            held = torch.arange(first, max(first, length - count * append))
            live[own[held // page_size], held % page_size] = True
    unused = ~live.to(device)[..., None, None]
    tokens = len(lengths) if counts is None else sum(counts) + sum(padding)
    call = {"q": normal(device, tokens, kv_heads * ratio, dim, dtype=dtype, scale=2)}
    if latent:
        call["qv"] = normal(device, tokens, kv_heads * ratio, value_dim, dtype=dtype, scale=2)
    for name, width in ("k", dim), ("v", value_dim or dim):
        call[f"{name}_pages"] = normal(device, *live.shape, kv_heads, width, dtype=dtype).masked_fill_(unused, math.nan)
        if append:
            call[name] = normal(device, tokens, kv_heads, width, dtype=dtype)
    call |= {"page_table": indices(device, table, index), "kv_lengths": indices(device, lengths, index)}
    if counts is not None:
        call["query_starts"] = indices(device, list(accumulate(counts, initial=padding[0])), index)
    return call if window is None else call | {"window": window}


def census(positions, dim, dtype=BF):
    """Values that are one-hot in their key's position. Under equal scores the result then counts the keys seen."""
    return torch.nn.functional.one_hot(positions % dim, dim).to(dtype)
