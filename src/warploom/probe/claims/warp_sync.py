"""The time of a warp sync, by how many lanes its mask names."""

from functools import partial

import torch

from warploom.pipeline.registers import LANES
from warploom.probe.finding import Check, Found, Measurement, Probe
from warploom.probe.kernels import kernel, sources
from warploom.probe.measuring import loop_clock, sample

CLAIMED_RATIO = 3
FULL, HALF = "all 32 lanes", "16 lanes"
_MASKED_LANES = {FULL: LANES, HALF: LANES // 2, "4 lanes": 4}
_KERNELS = {
    state: kernel("warp_sync", f"{state}_syncs", {"anchor": torch.int32, "mask": int, "rounds": int}, {}, threads=LANES)
    for state in ("converged", "diverged")
}
TIMES = {state: f"Time of a sync, {state}" for state in _KERNELS}


def measure() -> list[Measurement]:
    anchor, measurements = torch.empty(1, dtype=torch.int32, device="cuda"), []
    for state, run in _KERNELS.items():
        launches = {label: partial(run, 1, anchor=anchor, mask=2**lanes - 1) for label, lanes in _MASKED_LANES.items()}
        clocks = {label: loop_clock(launch) for label, launch in launches.items()}
        measurements.append(Measurement(TIMES[state], "ns", sample(clocks)))
    return measurements


def judge(found: Found) -> list[Check]:
    return [
        Check.about(f"{FULL} over {HALF}, {state}", "times", found[name][FULL].over(found[name][HALF]), CLAIMED_RATIO)
        for state, name in TIMES.items()
    ]


PROBE = Probe(
    "A masked warp sync is three times as cheap as a full one.",
    "One warp syncs in a loop, with a mask that is given at run time; the other lanes exit. Converged, as most code "
    "is, the compiler leaves only a NOP for each sync, whatever the mask. Diverged, the odd and the even lanes meet "
    "from different branches, so each sync really waits. The loop's own branch counts, once in 16 syncs.",
    measure,
    judge,
    lambda _: sources(_KERNELS.values()),
)
