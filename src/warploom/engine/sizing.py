"""From the constructor's arguments to the model that this process runs, and the sizes of its cache and steps."""

import hashlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from warploom.engine import generation_config
from warploom.engine.pages import PAGE_TOKENS, pages_for
from warploom.engine.runner import Sizes
from warploom.engine.team import Facts, Team
from warploom.models import loading
from warploom.models.checkpoint import Checkpoint, dtype_for
from warploom.models.decoder import context_of, page_bytes
from warploom.models.shard import shard, share_of
from warploom.models.weights import Weight
from warploom.ops.checksum.api import checksum
from warploom.runtime.checks import MAX_EXTENT, whole
from warploom.runtime.target import free_bytes

MOST_BATCH, MOST_STEP_TOKENS = 1024, 65536
_CPU_CACHE_BYTES = 1 << 30
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")  # in a configuration


class Limits(NamedTuple):
    max_batch: int
    kv_cache_bytes: int | None
    max_step_tokens: int

    @classmethod
    def checked(cls, max_batch: Any, kv_cache_bytes: Any, max_step_tokens: Any) -> "Limits":
        max_batch = whole("max_batch", max_batch, 1, MOST_BATCH + 1)
        max_step_tokens = whole("max_step_tokens", max_step_tokens, 1, MOST_STEP_TOKENS + 1)
        if max_step_tokens < max_batch:
            raise ValueError(f"max_step_tokens is {max_step_tokens}, but must be at least max_batch, {max_batch}")
        kv_cache_bytes = None if kv_cache_bytes is None else whole("kv_cache_bytes", kv_cache_bytes, 1)
        return cls(max_batch, kv_cache_bytes, max_step_tokens)


def _room(device: torch.device) -> int:
    return free_bytes(device) if device.type == "cuda" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _sizes(model: Any, limits: Limits, room: int, each: int) -> Sizes:
    """each: a page's bytes."""
    (max_batch, kv_cache_bytes, max_step_tokens), context = limits, context_of(model.config)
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
    return Sizes(pages, context, max_batch, min(max_step_tokens, max_batch * context))


class _Source(NamedTuple):
    """The whole model. It has no weights if they are to come from `checkpoint`."""

    model: Any
    copy_to: torch.device | None  # None where the engine shares the caller's weights
    scheme: str | None
    checkpoint: Checkpoint | None = None

    def part(self, rank: int, ranks: int, note: Callable[[Weight], None] | None = None) -> Any:
        """note: is shown each weight while it is whole."""

        def read(path: str) -> Weight:
            weight = self.checkpoint.read(path) if self.checkpoint else self.model.get_parameter(path).detach()
            if note:
                note(weight)
            return weight

        with torch.inference_mode():
            return shard(self.model, rank, ranks, self.copy_to, self.scheme, read)


def _open(model_or_name: Any, scheme: str | None, team: Team | None) -> _Source:
    if not loading.is_name(model_or_name):
        loading.check_model(model_or_name)
        return _Source(model_or_name, model_or_name.device if scheme else None, scheme)
    name, device = os.path.expanduser(model_or_name), _device_for_names(team)
    config, generation = loading.read_config(name), generation_config.read(name)
    dtype = getattr(model_or_name, "dtype", None) or dtype_for(name, config, device)
    if (fp8 := loading.is_fp8(config)) and scheme not in (None, "fp8"):
        raise ValueError(f"quantize is {scheme!r}, but {name} is already in FP8, and runs as it is: leave quantize out")
    if checkpoint := Checkpoint(name, config, dtype) if fp8 or scheme else None:
        model = checkpoint.model
    else:
        loading.check_model(model := loading.read(name, config, dtype))
    model.generation_config = generation
    return _Source(model, device, None if fp8 else scheme, checkpoint)


def prepare(model_or_name: Any, scheme: str | None, limits: Limits) -> tuple[Any, Sizes]:
    source = _open(model_or_name, scheme, None)
    model = source.part(0, 1) if source.scheme or source.checkpoint else source.model
    if source.copy_to and model is source.model:
        model.to(source.copy_to)
    return model, _sizes(model, limits, _room(model.device), page_bytes(model))


def _device_for_names(team: Team | None) -> torch.device:
    if team and team.comm:
        return team.comm.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _facts(source: _Source, weights: bytes) -> Facts:
    model, _, scheme, _ = source
    config = {f"config.{name}": value for name, value in model.config.to_dict().items() if name not in _INCIDENTAL}
    return {"quantize": scheme, **config, "the weights' dtype": model.dtype, "the weights": weights}


def prepare_shard(
    model_or_name: Any, scheme: str | None, limits: Limits, team: Team, prefix_cache: bool
) -> tuple[Any, Sizes]:
    """Every rank gets the same sizes: as many pages as the one with the most key heads, or the least room, can hold."""
    model, copy_to, *_ = source = _open(model_or_name, scheme, team)
    if team.comm and team.comm.device != (copy_to or model.device):
        raise ValueError(f"the model is on {model.device}, but group is a communicator on {team.comm.device}")
    digest = hashlib.sha256()

    def note(weight: Weight) -> None:
        digest.update(b"%d," % int(checksum([tensor.to(copy_to) for tensor in tree_leaves(weight)])))

    part = source.part(team.rank, team.size, note)
    facts = {**limits._asdict(), "prefix_cache": prefix_cache, "the kind of device": part.device.type}
    facts |= _facts(source, digest.digest())
    room = team.settle(facts, part.device, _room(part.device))
    most_key_heads = len(share_of(model.config, 0, team.size).key_heads)
    return part, _sizes(part, limits, room, page_bytes(model) // model.config.num_key_value_heads * most_key_heads)
