"""Making a core: loading this rank's shard, sizing the cache and steps, and compiling all that a step can need."""

import hashlib
import os
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from warploom.engine.copier import Copier
from warploom.engine.core import EngineCore
from warploom.engine.guard import WeightGuard
from warploom.engine.layout import WHOLE, Layout
from warploom.engine.offload import OffloadingPool
from warploom.engine.queues import CudaQueue, LocalQueue, Queue
from warploom.engine.runner import DECODE, Runner, Sizes
from warploom.engine.tp_group import TPGroup
from warploom.formats.packed import Weight, parts_of
from warploom.models.decoder import Decoder, ShardedDecoder
from warploom.models.live import ModelWatch
from warploom.models.loader import Model, Source, load
from warploom.models.shard import Shard
from warploom.ops.checksum.api import checksum
from warploom.ops.fallback import KERNEL_DTYPES
from warploom.runtime.cache import fetch
from warploom.runtime.capture import GraphPool
from warploom.runtime.checks import MAX_EXTENT, check_flag, whole
from warploom.runtime.compiler import Kernel
from warploom.runtime.counters import counters
from warploom.runtime.plan import dry_run
from warploom.runtime.settings import settings
from warploom.runtime.target import Target, describe, free_bytes, unsupported

MOST_BATCH, MOST_STEP_TOKENS = 1024, 65536
_SHORTEST = 2  # context: a token of prompt, and one of answer
_CPU_CACHE_BYTES = 1 << 30
_SNAPSHOTS = 2  # of a recurrent state, that a request leaves: at the end of its prompt, and of its answer
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")  # in a configuration


class Limits(NamedTuple):
    max_batch: int
    kv_cache_bytes: int | None
    max_step_tokens: int
    prefix_cache: bool
    max_context: int | None
    host_cache_bytes: int

    @classmethod
    def checked(
        cls,
        max_batch: Any,
        kv_cache_bytes: Any,
        max_step_tokens: Any,
        prefix_cache: Any,
        max_context: Any,
        host_cache_bytes: Any,
    ) -> "Limits":
        max_batch = whole("max_batch", max_batch, 1, MOST_BATCH + 1)
        max_step_tokens = whole("max_step_tokens", max_step_tokens, 1, MOST_STEP_TOKENS + 1)
        if max_step_tokens < max_batch:
            raise ValueError(f"max_step_tokens is {max_step_tokens}, but must be at least max_batch, {max_batch}")
        kv_cache_bytes = None if kv_cache_bytes is None else whole("kv_cache_bytes", kv_cache_bytes, 1)
        check_flag("prefix_cache", prefix_cache)
        max_context = None if max_context is None else whole("max_context", max_context, _SHORTEST)
        host_cache_bytes = whole("host_cache_bytes", host_cache_bytes, 0)
        if host_cache_bytes and not prefix_cache:
            raise ValueError("host_cache_bytes needs prefix_cache, by which the pages in host memory are found again")
        return cls(max_batch, kv_cache_bytes, max_step_tokens, prefix_cache, max_context, host_cache_bytes)


def context_of(source: Source, max_context: int | None) -> int:
    if max_context and max_context > source.spec.context:
        raise ValueError(f"max_context is {max_context}, but the model's context is {source.spec.context} tokens")
    return max_context or source.spec.context


def _host_blocks(source: Source, host_cache_bytes: int, ranks: int) -> int:
    layout = Layout(source.spec.state_specs(Shard()), source.dtype)
    lacking = {
        "tensor parallelism": ranks > 1,
        "a model with recurrent layers": layout.state_blocks,
        "a model with sliding windows": any(reach != WHOLE for reach in layout.reaches),
    }
    if lacks := next(filter(lacking.get, lacking), None):
        raise ValueError(f"host_cache_bytes is not implemented for {lacks}")
    room = free_bytes(torch.device("cpu"))
    if not layout.block_bytes <= host_cache_bytes < room:
        raise ValueError(
            f"host_cache_bytes is {host_cache_bytes}, but must be 0, or from one block, which takes "
            f"{layout.block_bytes} bytes in this model, to less than the host's {room} bytes of memory"
        )
    return host_cache_bytes // layout.block_bytes


def _sizes(model: Model, limits: Limits, room: int, host_blocks: int) -> Sizes:
    """The same on every rank, since blocks are taken to be as large as those of rank 0, which has the most heads."""
    (max_batch, kv_cache_bytes, max_step_tokens, prefix_cache, *_), context = limits, model.spec.context
    layout = Layout.fitting(model.spec.state_specs(Shard(0, model.shard.ranks)), model.dtype)
    each, needed = layout.block_bytes, partial(layout.blocks, step_tokens=max_step_tokens)
    if kv_cache_bytes is None:
        most = room // 2 if model.device.type == "cuda" else _CPU_CACHE_BYTES
        kv_cache_bytes = min(most, max_batch * (needed(context) + _SNAPSHOTS * layout.state_blocks) * each)
    elif kv_cache_bytes > room:
        raise ValueError(f"kv_cache_bytes is {kv_cache_bytes}, but {model.device} has room for at most {room}")
    least, most = needed(1), MAX_EXTENT // layout.page_tokens
    if not least <= (blocks := kv_cache_bytes // each) <= most:
        raise ValueError(
            f"kv_cache_bytes is {kv_cache_bytes}, but must hold {least} to {most} blocks, "
            f"which take {each} bytes each in this model"
        )
    context = bisect_right(range(1, context + 1), blocks, key=needed)  # so one sequence alone always fits
    max_step_tokens = min(max_step_tokens, max_batch * context)
    return Sizes(blocks, context, max_batch, max_step_tokens, prefix_cache, layout.page_tokens, host_blocks)


def prepare(source: Source, scheme: str | None, limits: Limits, tp: TPGroup | None) -> tuple[Model, Sizes]:
    """Raises unless every rank has the same settings and model. The cache fits the rank with the least room."""
    spec = replace(source.spec, context=context_of(source, limits.max_context))
    host_blocks = limits.host_cache_bytes and _host_blocks(source, limits.host_cache_bytes, tp.size if tp else 1)
    if not tp:
        model = load(source, Shard(), scheme)._replace(spec=spec)
        return model, _sizes(model, limits, free_bytes(model.device), host_blocks)
    if tp.comm and tp.comm.device != source.device:
        raise ValueError(f"the model is on {source.device}, but group is a communicator on {tp.comm.device}")
    digest = hashlib.sha256(repr(source.spec).encode())

    def note(weight: Weight) -> None:
        digest.update(b"%d," % int(checksum([tensor.to(source.device) for tensor in parts_of(weight)])))

    model = load(source, Shard(tp.rank, tp.size), scheme, note)._replace(spec=spec)
    facts = {**limits._asdict(), "the kind of device": model.device.type}
    facts["quantize"] = None if source.importer and source.importer.schemes else scheme
    facts |= {f"config.{name}": value for name, value in source.config.to_dict().items() if name not in _INCIDENTAL}
    facts |= {"the weights' dtype": model.dtype, "the weights": digest.digest()}
    return model, _sizes(model, limits, tp.settle(facts, model.device, free_bytes(model.device)), host_blocks)


def _decoder(model: Model, sizes: Sizes) -> Decoder:
    return (ShardedDecoder if model.shard.ranks > 1 else Decoder)(model, sizes.context)


def kernels_for(model: Model, sizes: Sizes, target: Target) -> set[Kernel]:
    """All that the engine's steps launch, but for collectives. Needs no GPU."""
    decoder = _decoder(model.outline(), sizes)
    with dry_run(target, every_size=False) as kernels:
        for program in Runner(decoder, sizes, Queue()).programs().values():
            program()
    return kernels


def _runs_on_kernels(runner: Runner, model: Model) -> bool:
    """In a graph, a reference would pay for the whole width of the block table at every step."""
    if settings.cache and not unsupported(model.device) and model.dtype in KERNEL_DTYPES:
        target = describe(model.device.index)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # running them would compile one at a time
            list(pool.map(lambda kernel: fetch(kernel, target.arch), kernels_for(model, runner.sizes, target)))
    fallbacks = counters.fallbacks
    runner.programs()[DECODE, 1]()
    return counters.fallbacks == fallbacks and not settings.disable


def _queue(device: torch.device, tp: TPGroup | None) -> Queue:
    if device.type == "cpu":
        return Queue()
    if tp and tp.local:
        return LocalQueue(device, tp.connect(device).stream, partial(tp.link.exchange, None))
    return CudaQueue(device)


@torch.inference_mode()
def make_core(model: Model, sizes: Sizes, watch: ModelWatch | None, tp: TPGroup | None) -> EngineCore:
    """Runs no collective, so it never waits for a peer, and leaves nothing to load while a peer waits for it."""
    comm = tp.connect(model.device) if tp else None
    decoder, queue = _decoder(model, sizes), _queue(model.device, tp)
    core = EngineCore(runner := Runner(decoder, sizes, queue))
    if tp:
        core.matchers.gather = tp.link.exchange
    if watch:
        gather = tp.link.exchange if tp else lambda checksum: [checksum]
        core.guard = WeightGuard(core.scheduler, lambda: gather(watch.checksum()), watch.nbytes, sharded=bool(tp))
    if sizes.host_blocks:
        with queue.warming_up():
            copier = Copier(queue, runner.arena.rows, sizes.host_blocks)
            copier.warm_up()
        ahead = runner.layout.blocks(sizes.max_step_tokens, sizes.max_step_tokens)
        core.cache.pool = OffloadingPool(sizes.blocks, copier, ahead)
    with queue.warming_up():
        graphed = isinstance(queue, CudaQueue) and _runs_on_kernels(runner, model)
        if isinstance(queue, LocalQueue) and not graphed:
            raise ValueError(
                "local ranks need a model that runs wholly on warploom's kernels, with no fallback and none disabled: "
                "loading one of PyTorch's while another rank waits would stall them both"
            )
        if isinstance(decoder, ShardedDecoder):
            for program in runner.programs().values() if graphed else ():
                program()
            decoder.comm = comm
        if isinstance(queue, CudaQueue):
            if graphed and not (comm and comm.fallback):
                pool = GraphPool(queue.device, queue.stream)  # one, since no program keeps what it allocates
                for key, program in runner.programs().items():  # a shard's would now wait for other ranks if it ran
                    runner.graphs[key] = pool.capture(program, warm_up=not tp).replay
            if watch:
                watch.checksum()  # loads its kernel
    return core
