"""A benchmark run, its saved form, and its comparison with another. Needs no torch, so that it works anywhere."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from warploom.bench import Refusal
from warploom.runtime.documents import LARGEST, checked_fields, read_document
from warploom.runtime.files import write_file

FORMAT, VERSION = "warploom-bench", 1
OURS = "warploom"
MEMORY_SLACK = 2**20  # the allocator rounds large blocks by up to this much
Method = Literal["graph", "host"]
METHODS = {"graph": "GPU time under CUDA graph replay", "host": "host time of a warm call"}
Count = Annotated[int, range(LARGEST)]


@dataclass
class Result:
    suite: str
    variant: str
    shape: list[Count]
    dtype: str
    method: Method
    microseconds: dict[str, float] = field(default_factory=dict)  # ours and each peer's; empty after a fault
    flops: Count = 0
    nbytes: Count = 0
    error: float = 0.0
    allowed_error: float = 0.0
    extra_bytes: Count = 0
    compile_seconds: list[float] = field(default_factory=list)
    fault: str | None = None

    @property
    def case(self) -> str:
        return f"{self.variant} {'x'.join(map(str, self.shape))}"

    @property
    def label(self) -> str:
        """What identifies a case from one run to the next."""
        return f"{self.suite} {self.case} {self.dtype}"

    @property
    def fastest_peer(self) -> str:
        return min((name for name in self.microseconds if name != OURS), key=self.microseconds.__getitem__)

    @property
    def speedup(self) -> float:
        """Over the fastest peer. A case with a fault scores 0."""
        return 0.0 if self.fault else self.microseconds[self.fastest_peer] / self.microseconds[OURS]

    @property
    def lost(self) -> bool:
        """At the precision that is shown."""
        return round(self.speedup, 2) < 1


@dataclass
class Run:
    machine: dict[str, str]
    results: list[Result]

    def by_suite(self) -> dict[str, list[Result]]:
        suites: dict[str, list[Result]] = {}
        for result in self.results:
            suites.setdefault(result.suite, []).append(result)
        return suites

    def as_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "machine": self.machine,
            "results": [asdict(result) | {"speedup": result.speedup} for result in self.results],
            "scores": {suite: score(results) for suite, results in self.by_suite().items()},
        }


def score(results: list[Result]) -> float:
    speedups = [result.speedup for result in results]
    return statistics.geometric_mean(speedups) if all(speedups) else 0.0


def _result(item: dict[str, Any], where: str) -> Result:
    result = Result(**checked_fields(item, get_type_hints(Result, include_extras=True), where))
    times = result.microseconds
    if not result.fault and (OURS not in times or len(times) < 2 or min(times.values()) < 1 / LARGEST):
        raise ValueError(f"{where}microseconds must hold a positive time of {OURS} and of a peer")
    return result


def load(path: Path) -> Run:
    try:
        document = read_document(path, FORMAT, VERSION)
        machine, results = checked_fields(document, {"machine": dict[str, str], "results": list[dict]}).values()
        if not results:
            raise ValueError("results must be a list of one or more cases")
        return Run(machine, [_result(item, f"results[{index}].") for index, item in enumerate(results)])
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def save(run: Run, path: Path) -> None:
    write_file(path, json.dumps(run.as_dict(), indent=1) + "\n")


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
    """Speed-ups are compared, not times, which drift with a GPU's power and temperature."""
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
