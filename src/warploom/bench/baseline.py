"""A run against a saved one. Speed-ups are compared, not times, which drift with a GPU's power and temperature."""

from dataclasses import dataclass

from warploom.bench import Refusal
from warploom.bench.record import Result, Run

MEMORY_SLACK = 2**20  # the allocator rounds large blocks by up to this much


@dataclass
class Comparison:
    compared: int
    regressions: dict[str, str]  # by case
    unmatched: list[str]  # cases that the baseline lacks
    machine_changes: dict[str, str]


def _regression(now: Result, before: Result, tolerance: float) -> str | None:
    if before.fault:
        return None
    if now.fault:
        return f"now fails: {now.fault}"
    if now.speedup < before.speedup * (1 - tolerance):
        return f"speed-up fell from {before.speedup:.2f}x to {now.speedup:.2f}x"
    if now.extra_bytes > before.extra_bytes * (1 + tolerance) + MEMORY_SLACK:
        return f"extra memory grew from {before.extra_bytes / 2**20:.1f} to {now.extra_bytes / 2**20:.1f} MiB"
    return None


def compare(run: Run, baseline: Run, tolerance: float) -> Comparison:
    earlier = {result.label: result for result in baseline.results}
    shared = [result for result in run.results if result.label in earlier]
    if not shared:
        raise Refusal("the baseline has no case with the same suite, variant, shape and dtype as one in this run")
    return Comparison(
        compared=len(shared),
        regressions={now.label: why for now in shared if (why := _regression(now, earlier[now.label], tolerance))},
        unmatched=[result.label for result in run.results if result.label not in earlier],
        machine_changes={
            key: f"{was} -> {run.machine.get(key)}"
            for key, was in baseline.machine.items()
            if run.machine.get(key) != was
        },
    )
