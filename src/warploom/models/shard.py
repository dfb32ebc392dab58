"""A rank's share of a model: some attention heads, some of the MLP's columns or experts, and some of the vocabulary."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.formats.pieces import check_finite
from warploom.formats.quantized import quantize
from warploom.gemm.problem import SCALE_BLOCK, VECTOR
from warploom.gemm.wgmma import SLAB
from warploom.models.decoder import MIXTURES
from warploom.models.loading import is_fp8
from warploom.models.weights import Weight, part_of, put, skeleton
from warploom.runtime.integers import ceil_div
from warploom.runtime.tracing import readable


class Share(NamedTuple):
    heads: range
    key_heads: range
    columns: range
    words: range
    experts: range


def _even_part(count: int, parts: int, index: int) -> range:
    """The first parts are the larger."""
    size, larger = divmod(count, parts)
    return range(index * size + min(index, larger), (index + 1) * size + min(index + 1, larger))


def _scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)


def _heads(heads: int, key_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank has whole key heads with all their queries or, if there are too few, some of one key head's queries."""
    ratio = heads // key_heads
    if ranks <= key_heads:
        own = _even_part(key_heads, ranks, rank)
        return _scaled(own, ratio), own
    key = next(key for key in range(key_heads) if rank in _even_part(ranks, key_heads, key))
    sharers = _even_part(ranks, key_heads, key)
    queries = _even_part(ratio, len(sharers), rank - sharers.start)
    return range(key * ratio + queries.start, key * ratio + queries.stop), range(key, key + 1)


def words_each(vocabulary: int, ranks: int) -> int:
    """The ranks' logits are gathered in equal, aligned parts, of which the last may not be full."""
    return ceil_div(vocabulary, ranks * VECTOR) * VECTOR


def share_of(config: Any, rank: int, ranks: int) -> Share:
    counts = {name: getattr(config, name) for name in ("num_attention_heads", "intermediate_size")}
    experts = getattr(config, MIXTURES.get(config.model_type, ""), 0)
    for name, count in (counts | ({MIXTURES[config.model_type]: experts} if experts else {})).items():
        if count < ranks:
            raise ValueError(f"group has {ranks} ranks, but the model's {name} is {count}: each needs one")
    width, each = config.intermediate_size, words_each(config.vocab_size, ranks)
    grains = SCALE_BLOCK if is_fp8(config) else SLAB, VECTOR, 1  # so that blocks stay whole, and TMA can address a view
    grain = next(grain for grain in grains if width // grain >= ranks)
    columns = _scaled(_even_part(ceil_div(width, grain), ranks, rank), grain)
    return Share(
        *_heads(config.num_attention_heads, config.num_key_value_heads, rank, ranks),
        range(width)[columns.start : columns.stop],
        range(config.vocab_size)[rank * each : (rank + 1) * each],
        _even_part(experts, ranks, rank),
    )


def _quantized(weight: Weight, path: str, scheme: str, device: torch.device | None) -> Weight:
    try:
        return quantize(weight.to(device), scheme) if isinstance(weight, Tensor) else weight
    except ValueError as error:
        raise ValueError(f"cannot quantise {path}: {error}") from error


def shard(
    model: Any,
    rank: int,
    ranks: int,
    copy_to: torch.device | None = None,
    scheme: str | None = None,
    read: Callable[[str], Weight] | None = None,
) -> Any:
    """A model of the same class and configuration, whose weights are this rank's parts: views, or else copies.

    scheme: quantises each matrix while it is whole, so that its values do not depend on the number of ranks.
    read: gives each weight by name, in place of the model's own.
    """
    share, dim = share_of(model.config, rank, ranks), model.model.layers[0].self_attn.head_dim
    queries, keys = _scaled(share.heads, dim), _scaled(share.key_heads, dim)
    rows = dict(q_proj=queries, k_proj=keys, v_proj=keys, gate_proj=share.columns, up_proj=share.columns)
    rows |= {"lm_head": share.words, "experts": share.experts}
    summed, part = {"o_proj": queries, "down_proj": share.columns}, skeleton(model)
    part.name_or_path, part.generation_config = model.name_or_path, model.generation_config

    def cut(weight: Weight, kind: str) -> Weight | None:
        if kind in rows:
            return part_of(weight, 0, rows[kind], model.dtype)
        if kind in summed and len(weight.shape) == 1:
            return None if rank else weight  # the all-reduce would add a bias once for each rank
        return part_of(weight, 1, summed[kind], model.dtype) if kind in summed else weight

    def own(path: str, given: Tensor) -> Weight | None:
        kind, tied = path.split(".")[-2], path == "lm_head.weight" and given is model.model.embed_tokens.weight
        weight = part.model.embed_tokens.weight.detach() if tied else read(path) if read else given.detach()
        if scheme and kind in rows | summed and given.ndim > 1:
            weight, tied = _quantized(weight, path, scheme, copy_to), False
        elif scheme and isinstance(weight, Tensor) and readable(weight):
            check_finite(path, weight := weight.to(copy_to))
        kept = cut(weight, kind)
        return kept if kept is None or tied or not copy_to else kept.to(copy_to, copy=True)

    for path, given in model.named_parameters(remove_duplicate=False):
        put(part, path, own(path, given))
    return part
