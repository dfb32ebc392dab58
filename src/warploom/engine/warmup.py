"""Making a core that compiles nothing once it takes requests."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from warploom.engine.core import EngineCore
from warploom.engine.guard import WeightGuard
from warploom.engine.queues import CudaQueue, LocalQueue, Queue
from warploom.engine.runner import DECODE, Runner, Sizes
from warploom.engine.tp_group import TPGroup
from warploom.models.decoder import Decoder, ShardedDecoder
from warploom.models.live import ModelWatch
from warploom.models.loader import Model
from warploom.ops.fallback import KERNEL_DTYPES
from warploom.runtime.cache import fetch
from warploom.runtime.compiler import Kernel
from warploom.runtime.counters import counters
from warploom.runtime.plan import dry_run
from warploom.runtime.settings import settings
from warploom.runtime.target import Target, describe, unsupported


def kernels_for(model: Model, sizes: Sizes, target: Target, tp: TPGroup | None = None) -> set[Kernel]:
    """All that the engine's steps launch, but for collectives. With `tp`, the model is a shard. Needs no GPU."""
    decoder = (ShardedDecoder if tp else Decoder)(model.outline(), sizes.context)
    with dry_run(target, every_size=False) as kernels:
        for program in Runner(decoder, sizes, Queue()).programs().values():
            program()
    return kernels


def _runs_on_kernels(runner: Runner, model: Model, sizes: Sizes, tp: TPGroup | None) -> bool:
    """In a graph, a reference would pay for the whole width of the block table at every step."""
    if settings.cache and not unsupported(model.device) and model.dtype in KERNEL_DTYPES:
        target = describe(model.device.index)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # running them would compile one at a time
            list(pool.map(lambda kernel: fetch(kernel, target.arch), kernels_for(model, sizes, target, tp)))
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
    decoder, queue = (ShardedDecoder if tp else Decoder)(model, sizes.context), _queue(model.device, tp)
    core = EngineCore(runner := Runner(decoder, sizes, queue))
    if watch:
        gather = tp.link.exchange if tp else lambda checksum: [checksum]
        core.guard = WeightGuard(core.scheduler, lambda: gather(watch.checksum()), watch.nbytes, sharded=bool(tp))
    with queue.warming_up():
        graphed = isinstance(queue, CudaQueue) and _runs_on_kernels(runner, model, sizes, tp)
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
                runner.graphs = queue.capture(runner.programs(), run=not tp)
            if watch:
                watch.checksum()  # loads its kernel
    return core
