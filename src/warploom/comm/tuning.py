"""Which algorithm `algorithm="auto"` takes for an all-reduce of a given size."""

import math
from collections.abc import Sequence

from warploom.planner.prediction import crossovers
from warploom.planner.presets import SYSTEMS, preset_for

Ranges = list[tuple[float, str]]  # ascending: the largest size of each range, and its algorithm
_ASSUMED_SYSTEM = "h100-sxm"  # for a Hopper GPU that has no preset, or whose preset's nodes are smaller
# Measured on an H100, by the number of ranks: up to how many bytes one-shot is the faster.
_LOCAL_ONE_SHOT = {2: 1 << 20, 3: 1 << 18, 4: 1 << 17, 5: 1 << 17, 6: 1 << 16, 7: 1 << 16, 8: 1 << 16}


def on_one_gpu(ranks: int) -> Ranges:
    return [(_LOCAL_ONE_SHOT[ranks], "one_shot"), (math.inf, "two_shot")]


def predicted(gpu_name: str, ranks: int, algorithms: Sequence[str]) -> Ranges:
    system = preset_for(gpu_name)
    if system is None or ranks > SYSTEMS[system].domain.gpus_per_node:
        system = _ASSUMED_SYSTEM
    ranges = crossovers("all_reduce", system=system, gpus=ranks, nodes=1, library="warploom", algorithms=algorithms)
    return [(each.largest_bytes, each.algorithm) for each in ranges]
