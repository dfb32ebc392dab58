"""What the loader does to a weight, dense or quantised."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.formats.packed import Weight, format_of, stack


def dequantized(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize(dtype)


def blocks(*weights: Any) -> list[Any]:
    """Of loaded weights, each of which is its own only block unless it is fused."""
    return [block for weight in weights for block in (weight if isinstance(weight, tuple) else (weight,))]


def stacked(name: str, experts: Sequence[Sequence[Weight]], dtype: torch.dtype) -> Weight:
    """Each expert's parts end to end, dequantised where no format can join them."""
    if packed := stack(experts):
        return packed
    parts = [part for each in experts for part in each]
    if any(map(format_of, parts)):
        formats = sorted({getattr(format_of(part), "name", str(dtype)) for part in parts})
        warnings.warn(f"{name} runs in {dtype}: its parts, in {' and '.join(formats)}, cannot be joined", stacklevel=2)
    return torch.cat([dequantized(part, dtype) for part in parts]).unflatten(0, (len(experts), -1))


def part_of(weight: Weight, axis: int, part: range, dtype: torch.dtype) -> Weight:
    """A view where there can be one. A part that begins inside a block of scales is dequantised to `dtype`."""
    if not isinstance(weight, Tensor) and not weight.can_narrow(axis, part.start):
        weight = dequantized(weight, dtype)
    return weight.narrow(axis, part.start, len(part))


def meta_twin(tensor: Tensor) -> Tensor:
    """A meta tensor of the same layout."""
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
