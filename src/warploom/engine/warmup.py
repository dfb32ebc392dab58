"""Making a runner that compiles nothing once it takes requests."""

import os
from concurrent.futures import ThreadPoolExecutor

from warploom.engine.queues import CudaQueue, LocalQueue, Queue
from warploom.engine.runner import DECODE, Runner, Sizes
from warploom.engine.team import Team
from warploom.models.decoder import Decoder, ShardedDecoder
from warploom.models.loader import Model
from warploom.ops.fallback import KERNEL_DTYPES
from warploom.runtime.cache import fetch
from warploom.runtime.compiler import Kernel
from warploom.runtime.counters import counters
from warploom.runtime.plan import dry_run
from warploom.runtime.settings import settings
from warploom.runtime.target import Target, describe, unsupported


def kernels_for(model: Model, sizes: Sizes, card: Target, team: Team | None = None) -> set[Kernel]:
    """All that the engine's steps launch, but for collectives. With a team, the model is its shard. Needs no GPU."""
    decoder = (ShardedDecoder if team else Decoder)(model.outline(), sizes.context)
    with dry_run(card, every_size=False) as kernels:
        for program in Runner(decoder, sizes, Queue()).programs().values():
            program()
    return kernels


def _runs_on_kernels(runner: Runner, model: Model, sizes: Sizes, team: Team | None) -> bool:
    """In a graph, a reference would pay for the whole width of the page table at every step."""
    if settings.cache and not unsupported(model.device) and model.dtype in KERNEL_DTYPES:
        target = describe(model.device.index)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # running them would compile one at a time
            list(pool.map(lambda kernel: fetch(kernel, target.arch), kernels_for(model, sizes, target, team)))
    fallbacks = counters.fallbacks
    runner.programs()[DECODE, 1]()
    return counters.fallbacks == fallbacks and not settings.disable


def make_runner(model: Model, sizes: Sizes) -> Runner:
    decoder = Decoder(model, sizes.context)
    if model.device.type == "cpu":
        return Runner(decoder, sizes, Queue())
    runner = Runner(decoder, sizes, queue := CudaQueue(model.device))
    with queue.warming_up():
        if _runs_on_kernels(runner, model, sizes, None):
            runner.graphs = queue.capture(runner.programs())
    return runner


def make_sharded_runner(part: Model, sizes: Sizes, team: Team) -> Runner:
    """Runs no collective, so it never waits for a peer, and leaves nothing to load while a peer waits for it."""
    comm, decoder = team.connect(part.device), ShardedDecoder(part, sizes.context)
    if part.device.type == "cpu":
        decoder.comm = comm
        return Runner(decoder, sizes, Queue())
    queue = LocalQueue(part.device, comm.stream, team.link) if team.local else CudaQueue(part.device)
    runner = Runner(decoder, sizes, queue)
    with queue.warming_up():
        graphed = _runs_on_kernels(runner, part, sizes, team)
        if team.local and not graphed:
            raise ValueError(
                "local ranks need a model that runs wholly on warploom's kernels, with no fallback and none disabled: "
                "loading one of PyTorch's while another rank waits would stall them both"
            )
        for program in runner.programs().values() if graphed else ():
            program()
        decoder.comm = comm
        if graphed and not comm.fallback:
            runner.graphs = queue.capture(runner.programs(), run=False)
    return runner
