"""A benchmark run, its saved form, and its comparison with another. Needs no torch, so that it works anywhere."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from warploom.bench import Refusal
from warploom.runtime.files import write_file

FORMAT, VERSION = "warploom-bench", 1
OURS = "warploom"
_LARGEST = 1e30  # of a figure that is read, so that every rate and ratio of them is finite
MEMORY_SLACK = 2**20  # the allocator rounds large blocks by up to this much
METHODS = {"graph": "GPU time under CUDA graph replay", "host": "host time of a warm call"}


@dataclass
class Result:
    suite: str
    variant: str
    shape: list[int]
    dtype: str
    method: str
    microseconds: dict[str, float] = field(default_factory=dict)  # ours and each peer's; empty after a fault
    flops: int = 0
    nbytes: int = 0
    error: float = 0.0
    allowed_error: float = 0.0
    extra_bytes: int = 0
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


Rule = tuple[Callable[[Any], bool], str]


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _LARGEST


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _map_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


_TEXT: Rule = (lambda value: isinstance(value, str), "text")
_AMOUNT: Rule = (_is_amount, f"a number from 0 to {_LARGEST:g}")
_RUN_RULES: dict[str, Rule] = {
    "machine": (_map_of(_TEXT[0]), "an object whose values are text"),
    "results": (lambda value: bool(value) and _list_of(lambda item: isinstance(item, dict))(value), "a list of cases"),
}
_RESULT_RULES: dict[str, Rule] = {
    **dict.fromkeys(("suite", "variant", "dtype"), _TEXT),
    "method": (lambda value: value in tuple(METHODS), " or ".join(map(repr, METHODS))),
    **dict.fromkeys(("flops", "nbytes", "error", "allowed_error", "extra_bytes"), _AMOUNT),
    "shape": (_list_of(lambda size: type(size) is int), "a list of whole numbers"),
    "microseconds": (
        _map_of(lambda value: _is_amount(value) and value > 1 / _LARGEST),
        "an object of positive numbers",
    ),
    "compile_seconds": (_list_of(_is_amount), "a list of numbers"),
    "fault": (lambda value: value is None or isinstance(value, str), "text or null"),
}


def _fields(data: dict[str, Any], rules: dict[str, Rule], prefix: str) -> dict[str, Any]:
    """Other keys are ignored, so that a later release can add some without a new version."""
    for key, (test, expected) in rules.items():
        if key not in data:
            raise ValueError(f"{prefix}{key} is missing")
        if not test(data[key]):
            raise ValueError(f"{prefix}{key} must be {expected}, not {data[key]!r:.60}")
    return {key: data[key] for key in rules}


def _parse(data: Any) -> Run:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}", so `warploom bench --save` did not write it')
    if data.get("version") != VERSION:
        raise ValueError(
            f"its format version is {data.get('version')!r}, and must be the number {VERSION} for this release"
        )
    run = Run(_fields(data, _RUN_RULES, "")["machine"], [])
    for index, item in enumerate(data["results"]):
        result = Result(**_fields(item, _RESULT_RULES, f"results[{index}]."))
        if not result.fault and (OURS not in result.microseconds or len(result.microseconds) < 2):
            raise ValueError(f"results[{index}].microseconds must hold the time of {OURS} and of a peer")
        run.results.append(result)
    return run


def load(path: Path) -> Run:
    try:
        return _parse(json.loads(path.read_bytes()))
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"cannot read {path}: it is not JSON in UTF-8 or UTF-16 ({error})") from error
    except ValueError as error:
        raise Refusal(f"cannot read {path}: {error}") from error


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
