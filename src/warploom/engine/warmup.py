"""Making a runner that compiles nothing once it takes requests."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from warploom.engine.loading import skeleton
from warploom.engine.model import Decoder
from warploom.engine.queues import CudaQueue, Queue
from warploom.engine.runner import DECODE, Runner, Sizes
from warploom.ops.routing import KERNEL_DTYPES
from warploom.runtime.cache import fetch
from warploom.runtime.compiler import Kernel
from warploom.runtime.counters import counters
from warploom.runtime.device import Device, describe, unsupported
from warploom.runtime.plan import rehearse
from warploom.runtime.settings import settings


def kernels_for(model: Any, sizes: Sizes, card: Device) -> set[Kernel]:
    """All that the engine's steps launch. Needs no GPU."""
    decoder = Decoder(skeleton(model), sizes.pages, sizes.context)
    decoder.layers = list({layer.window: layer for layer in decoder.layers}.values())  # they differ in nothing else
    with rehearse(card, every_size=False) as kernels:
        for program in Runner(decoder, sizes, Queue()).programs().values():
            program()
    return kernels


def make_runner(model: Any, sizes: Sizes) -> Runner:
    decoder = Decoder(model, sizes.pages, sizes.context)
    device = decoder.embedding.device
    if device.type == "cpu":
        return Runner(decoder, sizes, Queue())
    queue = CudaQueue(device)
    runner = Runner(decoder, sizes, queue)
    if settings.cache and not unsupported(device) and decoder.embedding.dtype in KERNEL_DTYPES:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # running them would compile one at a time
            list(pool.map(fetch, kernels_for(model, sizes, describe(device.index))))
    programs, fallbacks = runner.programs(), counters.fallbacks
    programs[DECODE, 1]()
    # In a graph, a reference would pay for the whole width of the page table at every step.
    if counters.fallbacks == fallbacks and not settings.disable:
        runner.graphs = queue.capture(programs)
    queue.finish()
    return runner
