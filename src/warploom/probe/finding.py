"""What a probe finds, and the one rule that turns it into a verdict."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from warploom.runtime.compiler import Kernel
    from warploom.runtime.target import Target

FORMAT, VERSION = "warploom-probe", 1
HOLDS, PARTLY, FALSE, UNDECIDED, NOT_RUN = "holds", "partly", "false", "undecided", "not run"
SLACK = 0.25  # by which a measurement may miss a claim's single figure
MARGIN = 1.03  # a smaller ratio of times is a tie
RULE = (
    "A figure is a median, and its spread runs between the quartiles. A check holds if all its spread is in the range "
    "that it needs, is false if none is, and is otherwise undecided. A claim holds, or is false, if all its checks "
    "agree on that. It holds partly if one holds and another is false, and is otherwise undecided. A claimed ratio or "
    f"speed may miss by {SLACK:.0%}, and times within {MARGIN - 1:.0%} are a tie."
)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


class Reading(NamedTuple):
    median: float
    low: float  # the quartiles
    high: float
    samples: int

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Reading":
        values = list(samples)
        if not values or not all(map(math.isfinite, values)):
            raise ValueError("a measurement is missing, or not finite")
        low, median, high = statistics.quantiles(values, method="inclusive") if values[1:] else values * 3
        return cls(median, low, high, len(values))

    def over(self, other: "Reading") -> "Reading | None":
        """The ratio, with the widest spread that the two allow. There is none if the divisor's spread reaches zero."""
        if other.low <= 0:
            return None
        samples = min(self.samples, other.samples)
        return Reading(self.median / other.median, self.low / other.high, self.high / other.low, samples)

    @property
    def spread(self) -> str:
        return f"{figure(self.low)} to {figure(self.high)}" if self.samples > 1 else ""


Readings = dict[str, Reading]  # by what was measured
Found = Mapping[str, Readings]  # by the name of a measurement


class Measurement(NamedTuple):
    name: str
    unit: str
    readings: Readings
    not_run: str | None = None  # why there are no readings


class Check(NamedTuple):
    """A part of a claim: that a quantity lies in a range."""

    quantity: str
    unit: str
    reading: Reading | None
    least: float | None = None
    most: float | None = None

    @classmethod
    def about(cls, quantity: str, unit: str, reading: Reading | None, claimed: float) -> "Check":
        return cls(quantity, unit, reading, claimed * (1 - SLACK), claimed * (1 + SLACK))

    @property
    def verdict(self) -> str:
        if self.reading is None:
            return UNDECIDED
        least, most = -math.inf if self.least is None else self.least, math.inf if self.most is None else self.most
        if least <= self.reading.low and self.reading.high <= most:
            return HOLDS
        return FALSE if self.reading.high < least or most < self.reading.low else UNDECIDED

    @property
    def found(self) -> str:
        return f"{figure(self.reading.median)} {self.unit}" if self.reading else "no figure"

    @property
    def needs(self) -> str:
        bounds = " to ".join(figure(bound) for bound in (self.least, self.most) if bound is not None)
        side = "at most " if self.least is None else "at least " if self.most is None else ""
        return f"{side}{bounds} {self.unit}"


class Probe(NamedTuple):
    claim: str
    method: str
    measure: Callable[[], list[Measurement]]
    judge: Callable[[Found], list[Check]]
    kernels: "Callable[[Target], Iterable[Kernel]]"  # to compile beforehand


@dataclass
class Finding:
    name: str
    claim: str
    method: str
    measurements: list[Measurement] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    not_run: str | None = None
    seconds: float = 0.0

    @property
    def verdict(self) -> str:
        if self.not_run:
            return NOT_RUN
        verdicts = {check.verdict for check in self.checks}
        return verdicts.pop() if len(verdicts) == 1 else PARTLY if {HOLDS, FALSE} <= verdicts else UNDECIDED

    def as_dict(self) -> dict[str, Any]:
        measurements = [
            each._asdict() | {"readings": {label: reading._asdict() for label, reading in each.readings.items()}}
            for each in self.measurements
        ]
        checks = [
            each._asdict() | {"reading": each.reading and each.reading._asdict(), "verdict": each.verdict}
            for each in self.checks
        ]
        return vars(self) | {"measurements": measurements, "checks": checks, "verdict": self.verdict}


class Survey(NamedTuple):
    machine: dict[str, str]
    findings: list[Finding]

    def as_dict(self) -> dict[str, Any]:
        probes = [finding.as_dict() for finding in self.findings]
        return {"format": FORMAT, "version": VERSION, "machine": self.machine, "rule": RULE, "probes": probes}
