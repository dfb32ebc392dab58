"""The loader. It takes one weight at a time from its source, so no more than one is ever whole or in 16 bits."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from warploom.formats.api import quantize, unwrap
from warploom.formats.chunks import check_finite
from warploom.formats.packed import Weight
from warploom.formats.schemes import layer_scheme
from warploom.models.checkpoint import Checkpoint
from warploom.models.live import LiveModule
from warploom.models.shard import Experts, Fused, Shard, Split
from warploom.models.siblings import kind_of
from warploom.models.spec import ModelSpec, Param, Weights, unsupported
from warploom.models.weights import blocks, meta_twin, part_of
from warploom.runtime.checks import choice
from warploom.torch_private.pytree import tree_map_only

Source = Checkpoint | LiveModule
_DTYPES = "bfloat16", "float16", "float32"


class Model(NamedTuple):
    spec: ModelSpec
    weights: Weights  # the shard's parts, by name
    shard: Shard

    @property
    def dtype(self) -> torch.dtype:
        return self.weights[self.spec.embedding.name].dtype

    @property
    def device(self) -> torch.device:
        return self.weights[self.spec.embedding.name].device

    def step_bytes(self, rows: float) -> float:
        """Of the weights that a step reads. Its rows are taken to choose their experts evenly and independently."""
        params = [param for node in (*self.spec.layers, self.spec.head) for param in node.params()]
        uses = ((param.use, block) for param in params for block in blocks(self.weights[param.name]))
        return sum((1 - (1 - use) ** rows) * block.nbytes for use, block in uses)

    def outline(self) -> Self:
        """A model that launches the same kernels: meta weights, the first layer, and one of each kind of the rest."""
        first, *rest = self.spec.layers
        kinds = {(layer, *map(kind_of, blocks(*layer.own(self.weights).values()))): layer for layer in rest}
        weights = tree_map_only(Tensor, meta_twin, self.weights)
        return self._replace(spec=replace(self.spec, layers=(first, *kinds.values())), weights=weights)


def open_source(
    model_or_name: Any, device: torch.device | None = None, dtype: Any = None, revision: str | None = None
) -> Source:
    """device: for the weights of a name or folder. A module's stay where they are, and as they are."""
    if dtype is not None:
        dtype = getattr(torch, choice("dtype", str(dtype).removeprefix("torch."), _DTYPES))
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be a string, not {type(revision).__name__}")
    if isinstance(model_or_name, str | os.PathLike):
        return Checkpoint(os.path.expanduser(model_or_name), device, dtype, revision)
    source = model_or_name if isinstance(model_or_name, Checkpoint) else LiveModule(model_or_name)
    if revision is not None:
        raise ValueError(f"revision is {revision!r}, but the model is loaded already: give that to from_pretrained")
    if dtype and dtype != source.dtype:
        raise ValueError(f"dtype is {dtype}, but the model is loaded in {source.dtype}: give that to from_pretrained")
    return source


def _scheme_of(param: Param, spec: ModelSpec, scheme: str) -> str | None:
    """What `quantize=scheme` makes of a weight."""
    head, experts = param.name == spec.head.weight, isinstance(param.axes[0], Experts)
    return layer_scheme(scheme, head=head, experts=experts) if param.quantizable else None


def _quantized(weight: Any, param: Param, scheme: str | None) -> Weight:
    if not scheme:
        check_finite(param.name, weight)
        return weight
    try:
        return unwrap(quantize(weight, scheme))
    except ValueError as error:
        raise ValueError(f"cannot quantise {param.name}: {error}") from error


def _parts(weight: Weight, param: Param, shard: Shard, dtype: torch.dtype) -> list[Weight]:
    """A shard's: one, or one for each block of a fused weight."""
    own = [weight]
    for index, axis in enumerate(param.axes):
        if isinstance(axis, Split):
            ranges = axis.parts(shard) if isinstance(axis, Fused) else [axis.part(shard)]
            own = [part_of(whole, index, part, dtype) for whole in own for part in ranges]
    return own


@torch.inference_mode()
def load(source: Source, shard: Shard, scheme: str | None, note: Callable[[Weight], None] | None = None) -> Model:
    """A shard's weights: views of a live module's, unless they are quantised, and otherwise copies.

    scheme: quantises each matrix while it is whole, so that its values do not depend on the number of ranks.
    note: is shown each weight as the source has it.
    """
    if source.spec.overflows_fp16 and source.dtype == torch.float16:
        raise unsupported(f"{source.config.model_type} in torch.float16, in which it overflows", ["torch.bfloat16"])
    if (importer := source.importer) and importer.schemes:
        if scheme and [scheme] != importer.schemes:
            raise ValueError(
                f"quantize is {scheme!r}, but {source.name} is already in {' and '.join(importer.schemes)}, and runs "
                "as it is: leave quantize out"
            )
        scheme, shard = None, shard._replace(k_block=importer.k_block)
    spec, weights = source.spec, dict[str, Any]()
    if scheme and not any(_scheme_of(param, spec, scheme) for param in spec.params()):
        raise ValueError(f"quantize is {scheme!r}, which is for experts, but the model has none: try 'w4a16'")

    def take(param: Param) -> Weight | tuple[Weight, ...]:
        tied = param.name == spec.head.weight and source.is_tied()
        weight = weights[spec.embedding.name] if tied else source.read(param)
        if note and not tied:
            note(weight)
        if scheme:
            weight = _quantized(weight, param, _scheme_of(param, spec, scheme))
        own = _parts(weight, param, shard, source.dtype)
        borrowed = isinstance(weight, Tensor) and (tied or source.module is not None)
        cut = shard.ranks > 1 and own[0].shape != weight.shape and not borrowed  # then a copy lets the whole go
        own = [part.to(source.device, copy=cut or bool(borrowed and scheme and not tied)) for part in own]
        return tuple(own) if len(own) > 1 else own[0]

    # The largest first, so that what is needed for a while comes when there is most room.
    for param in sorted(spec.params(), key=lambda param: -math.prod(param.shape)):
        weights[param.name] = take(param)
        if param.first_rank_only and shard.rank:
            del weights[param.name]
    return Model(spec, weights, shard)
