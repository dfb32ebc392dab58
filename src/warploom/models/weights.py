"""What the loader does to a weight, dense or quantised."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warploom.formats.quantized import QuantizedWeight
from warploom.gemm.problem import SCALE_BLOCK, Form
from warploom.torch_private.pytree import tree_leaves, tree_map_only

Weight = Tensor | QuantizedWeight


def format_of(weight: Weight) -> Form:
    return Form() if isinstance(weight, Tensor) else weight._form


def dequantized(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize(dtype)


def alike(weights: Sequence[Weight]) -> tuple[Weight, ...]:
    """In one format, which is dense where a checkpoint has left only some of them unquantised."""
    if len(set(map(format_of, weights))) == 1:
        return tuple(weights)
    dtype = next(weight.dtype for weight in weights if isinstance(weight, Tensor))
    return tuple(dequantized(weight, dtype) for weight in weights)


def stacked(parts: Sequence[Weight], experts: int, dtype: torch.dtype) -> Weight:
    """Each expert's parts end to end. They are dequantised unless each begins a block of scales."""
    aligned = len(parts) == experts or not parts[0].shape[0] % SCALE_BLOCK
    if aligned and not any(isinstance(part, Tensor) for part in parts):
        data, scales = (
            torch.cat(each).unflatten(0, (experts, -1)) for each in zip(*map(tree_leaves, parts), strict=True)
        )
        return QuantizedWeight(data, scales, "fp8", block=(SCALE_BLOCK, SCALE_BLOCK))
    return torch.cat([dequantized(part, dtype) for part in parts]).unflatten(0, (experts, -1))


def part_of(weight: Weight, axis: int, part: range, dtype: torch.dtype) -> Weight:
    """A view where there can be one. A part that begins inside a block of scales is dequantised to `dtype`."""
    if format_of(weight).block_scales and len(weight.shape) == 2 and part.start % SCALE_BLOCK:
        weight = dequantized(weight, dtype)
    return (weight.narrow if isinstance(weight, Tensor) else weight._narrow)(axis, part.start, len(part))


def meta_twin(tensor: Tensor) -> Tensor:
    """A meta tensor of the same layout."""
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def on_meta(weight: Weight) -> Weight:
    return tree_map_only(Tensor, meta_twin, weight)
