"""Trace and debug modes: run kernels from an instrumented build that reports their barriers. See include/watch.cuh."""

import contextlib
import json
import os
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch

from warploom.pipeline.api import Plan
from warploom.pipeline.declare import check_count
from warploom.pipeline.lower import warp_name
from warploom.pipeline.memory import BARRIER_BYTES
from warploom.pipeline.registers import LANES
from warploom.runtime.checks import timeout_seconds
from warploom.runtime.compiler import Kernel
from warploom.runtime.files import write_file
from warploom.runtime.launch import detours
from warploom.runtime.plan import Launch

MAX_TIMEOUT = 3600  # seconds
_RECORD = struct.Struct("QQIIII")
_WATCH = struct.Struct("QQQQQQQ")
_KINDS = {1: "wait", 2: "arrive", 3: "expect", 4: "stuck", 5: "stuck at sync", 6: "released again"}
_NAMED_BARRIERS = 16
_HEADER = '#include "include/pipeline.cuh"'  # which every pl.Kernel has, even with no pipeline
_one_at_a_time = threading.Lock()  # a watched kernel finds its buffers in a global of its module


class StuckError(RuntimeError):
    """A kernel waited on a barrier for longer than its timeout, or released a stage twice, and was stopped."""


class Event(NamedTuple):
    block: int
    role: str  # with the warp's number, as in the plan's protocols
    kind: str  # "wait", "arrive" or "expect"
    barrier: str
    slot: int
    value: int  # the parity waited for, the cluster rank signalled, or the bytes expected
    step: int  # how many stages of that buffer had gone by; for an order barrier, the block's tile
    start: int  # nanoseconds
    end: int


class TracedLaunch(NamedTuple):
    kernel: str
    plan: Plan
    events: list[Event]  # warp by warp, each in order
    dropped: int  # events that came after their warp's limit


class Trace:
    def __init__(self) -> None:
        self.launches: list[TracedLaunch] = []

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline that ui.perfetto.dev opens: a process for each block, a thread for each warp."""
        origin = min((event.start for launch in self.launches for event in launch.events), default=0)
        tracks: dict[tuple[str, str], dict[str, int]] = {}
        processes: dict[str, int] = {}
        entries = []
        for launch in self.launches:
            for event in launch.events:
                process = f"{launch.kernel}, block {event.block}"
                ids = {"pid": processes.setdefault(process, len(processes) + 1), "tid": len(tracks) + 1}
                entry = {"name": f"{event.kind} {event.barrier}", "ts": (event.start - origin) / 1e3}
                entry |= {"ph": "X", "dur": (event.end - event.start) / 1e3} if event.kind == "wait" else {"ph": "i"}
                args = {"slot": event.slot, "step": event.step, "value": event.value}
                entries.append({**entry, **tracks.setdefault((process, event.role), ids), "args": args})
        labels = [("process_name", {"pid": pid}, name) for name, pid in processes.items()]
        labels += [("thread_name", ids, role) for (_, role), ids in tracks.items()]
        names = [{"ph": "M", "name": kind, **ids, "args": {"name": label}} for kind, ids, label in labels]
        write_file(path, json.dumps({"traceEvents": names + entries, "displayTimeUnit": "ns"}))


def watched(kernel: Kernel) -> Kernel:
    return kernel._replace(source=f"#define WARPLOOM_WATCH\n{kernel.source}")


def _events(plan: Plan | None, warps: int, records: torch.Tensor) -> Iterator[Event]:
    """`records` is [the grid's warps, records, bytes], with zeros where nothing was written."""
    ranges, declared = (plan._warps.of.items(), plan._memory.barriers.values()) if plan else ((), ())
    roles = {own.first + i: warp_name(role, i) for role, own in ranges for i in range(role.warps)}
    barriers = {made.offset + i * BARRIER_BYTES: (made.name, i) for made in declared for i in range(made.slots)}
    written = records.any(-1).bool()
    unpacked = _RECORD.iter_unpack(records[written].numpy().tobytes())
    for (grid_warp, _), fields in zip(written.nonzero().tolist(), unpacked, strict=True):
        (block, warp), (start, end, kind, offset, value, step) = divmod(grid_warp, warps), fields
        name, slot = barriers.get(offset, ("ThisBlock", 0))
        yield Event(block, roles.get(warp, f"warp {warp}"), _KINDS[kind], name, slot, value, step, start, end)


def _blocked_on(event: Event) -> str:
    if event.kind == "stuck at sync":
        return f"waiting on named barrier {event.value}"
    if event.kind == "released again":
        return f"releasing {event.barrier}[{event.slot}] twice or out of order, at step {event.step}"
    return f"waiting on {event.barrier}[{event.slot}] for parity {event.value}, at step {event.step}"


def _describe(kernel: str, stuck: list[Event], seconds: float) -> str:
    culprits = [event for event in stuck if event.kind == "released again"]
    first = min(culprits or stuck, key=lambda event: event.start).block
    lines = []
    for cause, events in groupby((event for event in stuck if event.block == first), _blocked_on):
        who = [event.role for event in events]
        roles = who[0] if len(who) == 1 else f"{who[0]} to {who[-1]}"
        lines.append(f"  {roles}: {cause}")
    blocks = len({event.block for event in stuck})
    fate = "was stopped" if culprits else f"was stuck for {seconds:g} s"
    return "\n".join([f"{kernel} {fate} in {blocks} of its blocks. In block {first}:", *lines])


@dataclass(eq=False)
class _Watcher:
    seconds: float
    trace: Trace | None = None
    blocks: int = 0
    capacity: int = 0

    def __call__(
        self, launch: Launch, device: int, addresses: list[int], numbers: tuple[float, ...], stream: int
    ) -> None:
        from warploom.runtime import driver

        plan = launch.pipeline if isinstance(launch.pipeline, Plan) else None
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("trace and debug modes wait for each kernel, so no graph can be captured in them")
        driver.adopt_thread(device)
        if not plan and _HEADER not in launch.kernel.source:
            return driver.Launcher(launch, device, addresses).run(addresses, numbers, stream)
        launcher = driver.Launcher(launch._replace(kernel=watched(launch.kernel)), device, addresses)
        blocks, warps = launcher.clusters * launch.cluster_blocks, launch.threads // LANES
        traced = min(blocks, self.blocks) * warps
        records = torch.zeros(traced, self.capacity, _RECORD.size, dtype=torch.uint8, device=device)
        counts = torch.zeros(traced, dtype=torch.int32, device=device)
        stuck = torch.zeros(blocks * warps, 1, _RECORD.size, dtype=torch.uint8, device="cpu", pin_memory=True)
        arrivals = torch.zeros(blocks, _NAMED_BARRIERS, dtype=torch.int32, device=device)
        pointers = records.data_ptr(), counts.data_ptr(), stuck.data_ptr(), arrivals.data_ptr()
        watch = _WATCH.pack(*pointers, traced, self.capacity, int(self.seconds * 1e9))
        try:
            with _one_at_a_time:
                launcher.set_global("warploom_watch", watch)
                launcher.run(addresses, numbers, stream)
                torch.cuda.current_stream(device).synchronize()
            if self.trace is not None and plan:
                dropped = int((counts - self.capacity).clamp(min=0).sum())
                events = list(_events(plan, warps, records.cpu()))
                self.trace.launches.append(TracedLaunch(launch.kernel.name, plan, events, dropped))
        finally:  # even if stopping the kernel made it fault
            if stuck.any():
                raise StuckError(_describe(launch.kernel.name, list(_events(plan, warps, stuck)), self.seconds))


@contextlib.contextmanager
def _watching(watcher: _Watcher) -> Iterator[None]:
    detours.append(watcher)
    try:
        yield
    finally:
        detours.remove(watcher)


def debug(timeout: float = 2.0) -> contextlib.AbstractContextManager[None]:
    """In this block, a wait of over `timeout` seconds raises StuckError, naming the kernel, role, barrier and step."""
    return _watching(_Watcher(timeout_seconds(timeout, MAX_TIMEOUT)))


@contextlib.contextmanager
def trace(*, blocks: int = 8, events: int = 4096, timeout: float = 2.0) -> Iterator[Trace]:
    """Record the first `events` waits and arrivals of every warp in each kernel's first `blocks` blocks.

    timeout: as in `debug`, whose checks also apply.
    """
    check_count("blocks", blocks)
    check_count("events", events)
    recorded = Trace()
    with _watching(_Watcher(timeout_seconds(timeout, MAX_TIMEOUT), recorded, blocks, events)):
        yield recorded
