"""Shared memory's bandwidth, by the stride between a warp's lanes."""

from collections.abc import Callable
from functools import partial

import torch

from warploom.bench import Refusal
from warploom.bench.machine import current_target
from warploom.pipeline.registers import LANES, MAX_WARPS
from warploom.probe.finding import SLACK, Check, Found, Measurement, Probe
from warploom.probe.kernels import kernel, sources
from warploom.probe.measuring import loop_clock, sample

THREADS, COLUMNS = MAX_WARPS * LANES, 16
BANDWIDTH = "Bandwidth of shared memory, over all SMs"
NEIGHBOURS, CLAIMED = "stride 1", "stride 32"
# Each one's stride, and whether it is swizzled.
_PATTERNS = {
    **{f"stride {stride}": (stride, False) for stride in (1, 2, 4, 8, 16, 32)},
    "stride 33, padded": (33, False),
    "stride 32, swizzled": (32, True),
}
_KERNEL = kernel(
    "banks",
    "read_columns",
    {"totals": torch.int32, "stride": int, "swizzled": int, "rounds": int},
    {"LONGEST_STRIDE": max(stride for stride, _ in _PATTERNS.values()), "COLUMNS": COLUMNS},
    threads=THREADS,
)


def _clock(stride: int, swizzled: bool) -> Callable[[], float]:
    totals = torch.zeros(current_target().sms, MAX_WARPS, LANES, dtype=torch.int32, device="cuda")
    launch = partial(_KERNEL, len(totals), totals=totals, stride=stride, swizzled=swizzled)
    launch(rounds=COLUMNS)
    words = [[lane * stride + (column ^ lane * swizzled) for column in range(COLUMNS)] for lane in range(LANES)]
    if not (totals.cpu() == torch.tensor(words).sum(1)).all():
        raise Refusal(f"wrong words were read at stride {stride}")
    return loop_clock(launch)


def measure() -> list[Measurement]:
    nbytes = current_target().sms * THREADS * torch.int32.itemsize
    clocks = {label: _clock(*pattern) for label, pattern in _PATTERNS.items()}
    return [Measurement(BANDWIDTH, "TB/s", sample(clocks, lambda nanoseconds: nbytes / nanoseconds / 1e3))]


def judge(found: Found) -> list[Check]:
    share = found[BANDWIDTH][CLAIMED].over(found[BANDWIDTH][NEIGHBOURS])
    return [Check(f"bandwidth at {CLAIMED} over {NEIGHBOURS}", "times", share, least=1 - SLACK)]


PROBE = Probe(
    "A stride of 32 words avoids bank conflicts.",
    f"{THREADS} threads on every SM read 4-byte words of shared memory in a loop. Lane i reads word i * stride + c, "
    f"for each of {COLUMNS} columns c; swizzled, that column is c xor i. The words that were read are checked, and the "
    "difference between two loop lengths leaves out the launch.",
    measure,
    judge,
    lambda _: sources([_KERNEL]),
)
