"""What each kind of launch costs the host and the device."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cuda.bindings import driver as cu

from warploom.bench import Refusal
from warploom.bench.machine import current_target
from warploom.bench.timing import capture, event
from warploom.probe.finding import Check, Found, Measurement, Probe
from warploom.probe.measuring import sample
from warploom.runtime import driver
from warploom.runtime.arguments import Packed, Record
from warploom.runtime.compiler import Kernel
from warploom.runtime.plan import Launch
from warploom.torch_private.aten import spin

CLAIMED_RATIO = 2.2
THREADS, CLUSTER_BLOCKS = 128, 2
LAUNCHES = 100  # too few to fill the queue
HOLD_CYCLES = (5_000_000, 50_000_000)  # the second for a host that was too slow for the first
HOST, DEVICE = "Host time of a launch", "Device time of a launch"
PLAIN, COOPERATIVE, DEPENDENT = "plain", "cooperative", "dependent"
_SIDES = {"host": HOST, "device": DEVICE}
_NOTHING = Kernel("probe_nothing", '#include "probe/kernels/launches.cuh"')

Queue = Callable[[], object]  # puts LAUNCHES kernels on the stream


def configurations(sms: int, stream: int) -> dict[str, Any]:
    plain = Launch(_NOTHING, Packed(Record("Arguments", unused=0)), sms - sms % CLUSTER_BLOCKS, THREADS)
    cluster = plain._replace(clusters=plain.clusters // CLUSTER_BLOCKS, cluster_blocks=CLUSTER_BLOCKS)
    kinds = {PLAIN: plain, "cluster": cluster, COOPERATIVE: plain._replace(cooperative=True), DEPENDENT: plain}
    return {kind: driver.launch_config(each, each.clusters, stream, kind == DEPENDENT) for kind, each in kinds.items()}


def _call(times: int, function: Callable[..., Any], *arguments: Any) -> None:
    for _ in range(times):
        driver.checked("launch an empty kernel", function(*arguments))


def _microseconds(label: str, queue: Queue, side: str) -> float:
    """The GPU is held back until all are queued, so that neither side waits for the other."""
    for cycles in HOLD_CYCLES:
        spin(cycles)
        start, began = event(), time.perf_counter()
        queue()
        seconds, end = time.perf_counter() - began, event()
        held = not start.query()
        end.synchronize()
        if held:
            return (seconds * 1e6 if side == HOST else start.elapsed_time(end) * 1e3) / LAUNCHES
    raise Refusal(f"the host could not queue its launches ahead of the GPU: {label}")


def measure() -> list[Measurement]:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        driver.adopt_thread(stream.device.index)
        _, function = driver.load(_NOTHING, 0, stream.device.index)
        configs = configurations(current_target().sms, stream.cuda_stream)
        launches = {label: (cu.cuLaunchKernelEx, config, function, 0, 0) for label, config in configs.items()}
        queues: dict[str, Queue] = {label: partial(_call, LAUNCHES, *launch) for label, launch in launches.items()}
        graphs = {kernels: capture(partial(_call, kernels, *launches[PLAIN]), stream) for kernels in (1, LAUNCHES)}
        for kernels, graph in graphs.items():
            replay = cu.cuGraphLaunch, graph.raw_cuda_graph_exec(), stream.cuda_stream
            queues[f"in a graph of {kernels}"] = partial(_call, LAUNCHES // kernels, *replay)
        for queue in queues.values():  # the first of each kind loads or uploads something
            queue()
        stream.synchronize()
        return [
            Measurement(side, "us", sample({k: partial(_microseconds, k, q, side) for k, q in queues.items()}))
            for side in (HOST, DEVICE)
        ]


def judge(found: Found) -> list[Check]:
    ratios = {where: found[side][COOPERATIVE].over(found[side][PLAIN]) for where, side in _SIDES.items()}
    return [
        Check.about(f"cooperative over plain, on the {where}", "times", ratio, CLAIMED_RATIO)
        for where, ratio in ratios.items()
    ]


PROBE = Probe(
    "A cooperative launch costs 2.2 times a plain one.",
    f"An empty kernel, with a block for each SM, is launched {LAUNCHES} times behind a kernel that holds the GPU back "
    "until all are queued. Host time is the driver's call from Python, the binding included. Device time is from one "
    "kernel to the next. A graph's times are for each of its kernels.",
    measure,
    judge,
    lambda _: [_NOTHING],
)
