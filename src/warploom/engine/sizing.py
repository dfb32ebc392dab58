"""Loading this process's part of a model, and the sizes of its cache and steps."""

import hashlib
import os
from typing import Any, NamedTuple

import torch

from warploom.engine.cache import page_bytes
from warploom.engine.pages import PAGE_TOKENS, pages_for
from warploom.engine.runner import Sizes
from warploom.engine.tp_group import TPGroup
from warploom.formats.packed import Weight
from warploom.models.loader import Model, Source, load
from warploom.models.shard import Shard
from warploom.ops.checksum.api import checksum
from warploom.runtime.checks import MAX_EXTENT, check_flag, whole
from warploom.runtime.target import free_bytes
from warploom.torch_private.pytree import tree_leaves

MOST_BATCH, MOST_STEP_TOKENS = 1024, 65536
_CPU_CACHE_BYTES = 1 << 30
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")  # in a configuration


class Limits(NamedTuple):
    max_batch: int
    kv_cache_bytes: int | None
    max_step_tokens: int
    prefix_cache: bool

    @classmethod
    def checked(cls, max_batch: Any, kv_cache_bytes: Any, max_step_tokens: Any, prefix_cache: Any) -> "Limits":
        max_batch = whole("max_batch", max_batch, 1, MOST_BATCH + 1)
        max_step_tokens = whole("max_step_tokens", max_step_tokens, 1, MOST_STEP_TOKENS + 1)
        if max_step_tokens < max_batch:
            raise ValueError(f"max_step_tokens is {max_step_tokens}, but must be at least max_batch, {max_batch}")
        kv_cache_bytes = None if kv_cache_bytes is None else whole("kv_cache_bytes", kv_cache_bytes, 1)
        check_flag("prefix_cache", prefix_cache)
        return cls(max_batch, kv_cache_bytes, max_step_tokens, prefix_cache)


def _room(device: torch.device) -> int:
    return free_bytes(device) if device.type == "cuda" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _sizes(model: Model, limits: Limits, room: int) -> Sizes:
    """The same on every rank, since pages are taken to be as large as those of rank 0, which has the most KV heads."""
    (max_batch, kv_cache_bytes, max_step_tokens, prefix_cache), context = limits, model.spec.context
    each = page_bytes(model.spec.state_specs(Shard(0, model.shard.ranks)), model.dtype)
    if kv_cache_bytes is None:
        most = room // 2 if model.device.type == "cuda" else _CPU_CACHE_BYTES
        kv_cache_bytes = min(most, max_batch * pages_for(context) * each)
    elif kv_cache_bytes > room:
        raise ValueError(f"kv_cache_bytes is {kv_cache_bytes}, but {model.device} has room for at most {room}")
    if not 1 <= (pages := kv_cache_bytes // each) <= MAX_EXTENT // PAGE_TOKENS:
        raise ValueError(
            f"kv_cache_bytes is {kv_cache_bytes}, but must hold 1 to {MAX_EXTENT // PAGE_TOKENS} pages, "
            f"which take {each} bytes each in this model"
        )
    context = min(context, pages * PAGE_TOKENS)
    return Sizes(pages, context, max_batch, min(max_step_tokens, max_batch * context), prefix_cache)


def prepare(source: Source, scheme: str | None, limits: Limits, tp: TPGroup | None) -> tuple[Model, Sizes]:
    """Raises unless every rank has the same settings and model. The cache fits the rank with the least room."""
    if not tp:
        model = load(source, Shard(), scheme)
        return model, _sizes(model, limits, _room(model.device))
    if tp.comm and tp.comm.device != source.device:
        raise ValueError(f"the model is on {source.device}, but group is a communicator on {tp.comm.device}")
    digest = hashlib.sha256(repr(source.spec).encode())

    def note(weight: Weight) -> None:
        digest.update(b"%d," % int(checksum([tensor.to(source.device) for tensor in tree_leaves(weight)])))

    model = load(source, Shard(tp.rank, tp.size), scheme, note)
    facts = {**limits._asdict(), "the kind of device": model.device.type}
    facts["quantize"] = None if source.importer else scheme
    facts |= {f"config.{name}": value for name, value in source.config.to_dict().items() if name not in _INCIDENTAL}
    facts |= {"the weights' dtype": model.dtype, "the weights": digest.digest()}
    return model, _sizes(model, limits, tp.settle(facts, model.device, _room(model.device)))
