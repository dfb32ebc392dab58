"""A model's weights, floating-point or quantised: cutting and copying them, and making a model of them."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from warploom.formats.quantized import QuantizedWeight
from warploom.gemm.problem import SCALE_BLOCK, Form

Weight = Tensor | QuantizedWeight
BLOCK = SCALE_BLOCK, SCALE_BLOCK


def skeleton(model: Any) -> Any:
    """What the model's configuration describes, with no weights."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config)).to(model.dtype)


def named_weights(module: nn.Module) -> Iterator[tuple[str, Weight]]:
    """A tied weight comes once under each name."""
    for path, part in module.named_modules(remove_duplicate=False):
        quantized = {name: item for name, item in vars(part).items() if isinstance(item, QuantizedWeight)}
        for name, weight in (*part.named_parameters(recurse=False), *quantized.items()):
            yield f"{path}.{name}", weight


def put(model: nn.Module, path: str, weight: Weight | None) -> None:
    """A quantised weight is a plain attribute, so the model is good only for a decoder to read."""
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    delattr(module, name)
    setattr(module, name, nn.Parameter(weight, requires_grad=False) if isinstance(weight, Tensor) else weight)


def form_of(weight: Weight) -> Form:
    return Form() if isinstance(weight, Tensor) else weight._form


def widened(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize(dtype)


def part_of(weight: Weight, axis: int, part: range, dtype: torch.dtype) -> Weight:
    """A view where there can be one. A part that begins inside a block of scales is dequantised to `dtype`."""
    if form_of(weight).block_scales and len(weight.shape) == 2 and part.start % SCALE_BLOCK:
        weight = widened(weight, dtype)
    return (weight.narrow if isinstance(weight, Tensor) else weight._narrow)(axis, part.start, len(part))


def meta_twin(tensor: Tensor) -> Tensor:
    """A meta tensor of the same layout."""
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def meta_model(model: Any) -> Any:
    """With the layouts of the model's weights, which may be a shard's, and none of their values."""
    twin, weights = skeleton(model), dict(named_weights(model))
    for path in dict(named_weights(twin)) | weights:
        put(twin, path, tree_map_only(Tensor, meta_twin, weights.get(path)))
    return twin
