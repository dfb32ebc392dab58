"""The time of one barrier at each level."""

from functools import partial
from typing import Any

import torch

from warploom import pipeline as pl
from warploom.bench.machine import current_target
from warploom.probe.finding import Check, Found, Measurement, Probe
from warploom.probe.kernels import kernel, sources
from warploom.probe.measuring import loop_clock, sample

THREADS, CLUSTER_BLOCKS = 256, 8
TIME = "Time of a barrier"
BLOCK, CLUSTER, GRID = "block, __syncthreads", f"cluster of {CLUSTER_BLOCKS}", "grid, a block on every SM"


def _kernel(entry: str, **options: Any) -> pl.Kernel:
    return kernel("barriers", entry, {"anchor": torch.int32, "rounds": int}, {}, threads=THREADS, **options)


# With the blocks of each: None is one for every SM.
_LEVELS = {
    BLOCK: (_kernel("block_barriers"), 1),
    "block, mbarrier": (_kernel("mbarriers"), 1),
    CLUSTER: (_kernel("cluster_barriers", cluster=CLUSTER_BLOCKS), CLUSTER_BLOCKS),
    f"{CLUSTER}, ordering no memory": (_kernel("relaxed_cluster_barriers", cluster=CLUSTER_BLOCKS), CLUSTER_BLOCKS),
    GRID: (_kernel("grid_barriers", cooperative=True), None),
}


def measure() -> list[Measurement]:
    anchor = torch.empty(1, dtype=torch.int32, device="cuda")
    launches = {
        label: partial(run, blocks or current_target().sms, anchor=anchor) for label, (run, blocks) in _LEVELS.items()
    }
    readings = sample({label: loop_clock(launch) for label, launch in launches.items()})
    _LEVELS[GRID][0].check()
    return [Measurement(TIME, "ns", readings)]


def judge(found: Found) -> list[Check]:
    ranges = {BLOCK: (10, 50), CLUSTER: (100, 500), GRID: (1000, None)}
    return [Check(label, "ns", found[TIME][label], *bounds) for label, bounds in ranges.items()]


PROBE = Probe(
    "Block, multi-block and grid barriers cost 10 to 50 ns, 100 to 500 ns and over 1 us.",
    f"Blocks of {THREADS} threads pass barriers in a loop, with no work between them, so none waits for a straggler or "
    "for stores to drain. The difference between two loop lengths leaves out the launch. The mbarrier, cluster and "
    "grid barriers are the arrive and wait of warploom's groups.",
    measure,
    judge,
    lambda _: sources(run for run, _ in _LEVELS.values()),
)
