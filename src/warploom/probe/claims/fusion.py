"""A GEMM with a ReLU and a scale, as one kernel and as three."""

from collections.abc import Callable

import torch
from torch import Tensor

import warploom as wl
from warploom.bench import Refusal, timing
from warploom.bench.timing import graph_clock
from warploom.probe.counters import l2_lookups
from warploom.probe.finding import Check, Found, Measurement, Probe, Reading
from warploom.probe.measuring import checked_errors, meta, random, sample
from warploom.runtime.compiler import Kernel
from warploom.runtime.plan import dry_run
from warploom.runtime.target import Target

ROWS, COLUMNS, DEPTH, SCALE, INPUT_SETS = 8192, 4096, 1024, 0.5, 4
UNFUSED, FUSED = "unfused", "fused"
TIME, HIT_RATE = "Time", "L2 hit rate"
CLAIMED_RATES, POINTS = {UNFUSED: 68, FUSED: 92}, 5  # by which a rate may miss
KERNELS_A_CALL = {UNFUSED: 3, FUSED: 1}
_WAYS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    UNFUSED: lambda x, weight: wl.linear(x, weight).relu() * SCALE,
    FUSED: lambda x, weight: wl.linear(x, weight, activation="relu", scale=SCALE),
}


def _inputs() -> list[tuple[Tensor, Tensor]]:
    return [(random(ROWS, DEPTH), random(COLUMNS, DEPTH, std=DEPTH**-0.5)) for _ in range(INPUT_SETS)]


def profiled() -> None:
    """What Nsight Compute runs, in a process of its own."""
    sets = _inputs()
    for way in _WAYS.values():
        way(*sets[-1])
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        for way in _WAYS.values():
            for call in range(timing.ROUNDS):
                way(*sets[call % INPUT_SETS])
        torch.cuda.synchronize()


def hit_rates() -> Measurement:
    try:
        lookups = l2_lookups(f"from {__name__} import profiled; profiled()")
        if len(lookups) != (expected := timing.ROUNDS * sum(KERNELS_A_CALL.values())):
            raise Refusal(f"ncu reported {len(lookups)} kernels, and not the {expected} that ran")
    except (Refusal, OSError) as error:
        return Measurement(HIT_RATE, "%", {}, not_run=str(error))
    parts = torch.tensor(lookups).split([timing.ROUNDS * KERNELS_A_CALL[label] for label in _WAYS])
    rates = {}
    for label, part in zip(_WAYS, parts, strict=True):
        hits, misses = part.view(timing.ROUNDS, KERNELS_A_CALL[label], -1).sum(1).T
        rates[label] = Reading.of((100 * hits / (hits + misses)).tolist())
    return Measurement(HIT_RATE, "%", rates)


def measure() -> list[Measurement]:
    sets = _inputs()
    x, weight = sets[0]
    exact = (x.float() @ weight.float().T).relu() * SCALE
    for label, way in _WAYS.items():
        checked_errors(f"the {label} GEMM", way(x, weight), exact)
    times = sample({label: graph_clock(way, sets) for label, way in _WAYS.items()})
    return [Measurement(TIME, "us", times), hit_rates()]


def judge(found: Found) -> list[Check]:
    return [
        Check(f"L2 hit rate, {label}", "%", found[HIT_RATE].get(label), rate - POINTS, rate + POINTS)
        for label, rate in CLAIMED_RATES.items()
    ]


def kernels(target: Target) -> set[Kernel]:
    with dry_run(target, every_size=False) as needed:
        for way in _WAYS.values():
            way(meta(ROWS, DEPTH), meta(COLUMNS, DEPTH))
    return needed


PROBE = Probe(
    "Fusing ReLU and scale lifts L2 hits from 68% to 92%.",
    f"warploom's fp16 GEMM of {ROWS}x{COLUMNS}x{DEPTH}, with the ReLU and the scale in its epilogue, or in two "
    "PyTorch kernels after it. Results are checked, and then timed under graph replay on rotating inputs. A hit rate "
    "is over the sectors that all of a call's kernels read or write, as Nsight Compute counts them with the caches "
    "left warm. It depends on the shape, which the claim does not give.",
    measure,
    judge,
    kernels,
)
