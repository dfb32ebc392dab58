"""What looks wrong in a run: by itself, beside the fit, and beside the system that the fit started from."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warploom.planner.fitting import job_of, predicted
from warploom.planner.sweeps import Sweep
from warploom.planner.systems import System
from warploom.planner.units import format_size

# Ratios of times. Healthy machines of one kind differ by 40% on small messages, and by far less on large ones.
_SLOW_SIZE, _JITTER, _SLOW_RUN, _LATE_RUN, _POOR_FIT = 1.35, 2.0, 1.25, 2.0, 1.15
_SMALL, _LARGE, _MOST_NAMED = 2**12, 2**24, 6


class Finding(NamedTuple):
    kind: str
    message: str
    sizes: tuple[int, ...] = ()


def findings(sweep: Sweep, fitted: System, base: System) -> Iterator[Finding]:
    yield from (Finding(*note) for note in sweep.notes)
    times, ratios = sweep.microseconds, sweep.microseconds / predicted(sweep, fitted)
    over_larger = times / np.minimum.accumulate(times[::-1])[::-1]
    free, inverted = ~sweep.launch_bound, over_larger > _SLOW_SIZE
    if not free.all():
        cause = f"one process drove {sweep.gpus_per_process} GPUs, so times up to {format_size(sweep.sizes[~free][-1])}"
        yield Finding("launch_bound", f"{cause} are mostly its launches: run one process for each GPU")
    yield from _sizes("inversion", "slower than a larger message", sweep, over_larger, inverted)
    yield from _sizes("slow_size", "slower than the fit", sweep, ratios, (ratios > _SLOW_SIZE) & free & ~inverted)
    if sweep.library == "nccl":
        spread = sweep.slower / times
        yield from _sizes("jitter", "its readings of one size disagree", sweep, spread, spread > _JITTER)
        yield from _beside(sweep, base)
    if free.any() and (typical := np.median(np.abs(1 / ratios[free] - 1))) > _POOR_FIT - 1:
        cause = "it may differ from the other logs in its machine or settings"
        yield Finding("poor_fit", f"the median error is {typical:.0%}: {cause}")


def _sizes(kind: str, what: str, sweep: Sweep, ratios: np.ndarray, flagged: np.ndarray) -> Iterator[Finding]:
    sizes = sweep.sizes[flagged].tolist()
    named = [f"{format_size(size)} ({ratio:.1f}x)" for size, ratio in zip(sizes, ratios[flagged], strict=True)]
    if named:
        rest = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        yield Finding(kind, f"{what} at {', '.join(named[:_MOST_NAMED])}{rest}", tuple(sizes))


def _beside(sweep: Sweep, base: System) -> Iterator[Finding]:
    """A fit follows a run that is slow throughout, so only another system can show that up."""
    job, expected, times = job_of(sweep, base), predicted(sweep, base), sweep.microseconds
    across = job.ranks.domains > 1
    name = f"{base.name} on {base.network.name}" if across else base.name
    if sweep.sizes[-1] >= _LARGE and (times / expected)[-2:].min() > _SLOW_RUN:
        got, due = (job.bus_factor * sweep.sizes[-1] / each[-1] / 1e3 for each in (times, expected))
        suspects = "the number and speed of NICs, and GPUDirect RDMA" if across else "links, peer access and NVLS"
        message = f"busbw at {format_size(sweep.sizes[-1])} is {got:.0f} GB/s, where {name} gives {due:.0f}"
        yield Finding("low_bandwidth", f"{message}: check {suspects}")
    small = (sweep.sizes <= _SMALL) & ~sweep.launch_bound
    if small.any() and np.median((times / expected)[small]) > _LATE_RUN:
        got, due = np.median(times[small]), np.median(expected[small])
        yield Finding("high_latency", f"small messages take {got:.0f} us, where {name} takes {due:.0f}")
