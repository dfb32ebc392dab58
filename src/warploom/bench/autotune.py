"""The search behind `warploom tune`: many tiles briefly, the fastest with fewer stages, and then the best at length."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warploom.bench import Refusal, one_line, progress
from warploom.bench.harness import Harness, open_harness
from warploom.bench.precompile import precompile
from warploom.gemm import candidates, cost
from warploom.gemm.problem import Problem
from warploom.gemm.tiles import Tiling
from warploom.gemm.tuning.entry import Choice, Key
from warploom.ops.linear.api import LinearCall
from warploom.ops.linear.plan import describe_problem, plan_tiling
from warploom.runtime.compiler import CompilerError
from warploom.runtime.target import Target


class Phase(NamedTuple):
    name: str
    reading: float  # microseconds
    rounds: int


TILES, STAGES, FINAL = Phase("tiles", 600, 3), Phase("stages", 1500, 5), Phase("final", 5000, 15)
FEWEST, MOST = 12, 64  # candidates in the first phase
FIRST_PHASE_MICROSECONDS, CALLS_EACH = 600_000, 12  # its GPU time, and the fewest calls that a candidate takes of that
HOPELESS = 2.0  # times the least predicted time
LEADERS, VARIED, FINALISTS = 6, 3, 4
LEAST_GAIN = 0.01  # however steady the readings: another day or another GPU of the model differs by as much


@dataclass
class Candidate:
    predicted: float
    microseconds: dict[str, float] = field(default_factory=dict)  # by phase; comparable only within one
    fault: str | None = None


def shortlist(problem: Problem, target: Target) -> list[Tiling]:
    """The cost model's choice, each tile's most promising tiling, and then the most promising of the rest."""
    every = candidates.tilings_of(problem, candidates.tunable_variants(problem), target)
    predicted = {tiling: cost.predict(problem, tiling, target) for tiling in every}
    least = min(predicted.values())
    ranked = sorted(every, key=predicted.__getitem__)
    ranked = [t for place, t in enumerate(ranked) if place < FEWEST or predicted[t] <= HOPELESS * least]
    best_of_tile = {tiling.variant: tiling for tiling in reversed(ranked)}
    firsts = [tiling for tiling in ranked if best_of_tile[tiling.variant] == tiling]
    room = max(FEWEST, min(MOST, int(FIRST_PHASE_MICROSECONDS / (CALLS_EACH * least))))
    return list(dict.fromkeys([cost.choose(problem, target), *ranked[: FEWEST // 2], *firsts, *ranked]))[:room]


def with_fewer_stages(problem: Problem, tiling: Tiling, target: Target) -> list[Tiling]:
    """Fewer stages leave room for more staging, or for the next kernel to move in early."""
    choice = Choice.of(tiling)
    counts = {choice.stages - 1, choice.stages * 2 // 3, choice.stages // 2, choice.stages // 3}
    found = (choice._replace(stages=count).tiling(problem, target) for count in sorted(counts))
    return [tiling for tiling in found if tiling]


class Sweep:
    """One problem's search, and what it has found."""

    def __init__(self, call: LinearCall, target: Target) -> None:
        self.call, self.target, self.problem = call, target, describe_problem(call)
        self.key, self.untuned = Key.of(self.problem), cost.choose(self.problem, target)
        self.pending = shortlist(self.problem, target)  # for the next phase
        self.candidates: dict[Tiling, Candidate] = {}
        self.best, self.noise = self.untuned, 0.0
        self.fault: str | None = None

    def final(self, tiling: Tiling) -> float:
        return self.candidates[tiling].microseconds[FINAL.name]

    @property
    def loss(self) -> float:
        """How much longer the cost model's choice takes than the best, as a fraction."""
        return self.final(self.untuned) / self.final(self.best) - 1

    @property
    def winner(self) -> Choice | None:
        return Choice.of(self.best) if self.loss > self.noise else None

    def _admit(self, harness: Harness) -> list[Tiling]:
        for tiling in self.pending:
            candidate = self.candidates.setdefault(tiling, Candidate(cost.predict(self.problem, tiling, self.target)))
            candidate.fault = harness.capture(tiling)
        if fault := self.candidates[self.untuned].fault:
            raise Refusal(f"the cost model's own choice failed: {fault}")
        return [tiling for tiling in self.pending if not self.candidates[tiling].fault]

    def _time(self, harness: Harness, tilings: Sequence[Tiling], phase: Phase) -> dict[Tiling, list[float]]:
        """Each one's readings, fastest first."""
        readings = harness.time(tilings, phase.reading, phase.rounds)
        for tiling, values in readings.items():
            self.candidates[tiling].microseconds[phase.name] = statistics.median(values)
        return dict(sorted(readings.items(), key=lambda item: statistics.median(item[1])))

    def survey(self, harness: Harness) -> None:
        leaders = list(self._time(harness, self._admit(harness), TILES))[:LEADERS]
        others = [
            other for leader in leaders[:VARIED] for other in with_fewer_stages(self.problem, leader, self.target)
        ]
        self.pending = list(dict.fromkeys([self.untuned, *leaders, *others]))

    def decide(self, harness: Harness) -> None:
        leaders = list(self._time(harness, self._admit(harness), STAGES))[:FINALISTS]
        readings = self._time(harness, list(dict.fromkeys([self.untuned, *leaders])), FINAL)
        self.best = next(iter(readings))
        # Ratios within a round cancel the clock's drift. This is about 2.5 standard errors of their median.
        ratios = [untuned / best for untuned, best in zip(readings[self.untuned], readings[self.best], strict=True)]
        low, _, high = statistics.quantiles(ratios)
        self.noise = max(LEAST_GAIN, 2.3 * (high - low) / math.sqrt(len(ratios)))


def _run_step(sweeps: Sequence[Sweep], target: Target, label: str, step: Callable[[Sweep, Harness], None]) -> None:
    """All the problems take each step together, so that its kernels compile side by side."""
    plans = (plan_tiling(sweep.problem, tiling) for sweep in sweeps for tiling in sweep.pending)
    precompile((kernel for plan in plans for kernel in plan.kernels), target, CompilerError)
    for index, sweep in enumerate(sweeps, 1):
        progress(f"[{index}/{len(sweeps)}] {label} of {sweep.key}: {len(sweep.pending)} candidates")
        try:
            with open_harness(sweep.call) as harness:
                step(sweep, harness)
        except (Refusal, RuntimeError) as error:  # one failure must not cost the rest of a long run
            sweep.fault = one_line(error)


def tune(calls: Iterable[LinearCall], target: Target) -> list[Sweep]:
    """One sweep for each key among the calls, whose tensors give only layouts and may be on the meta device."""
    distinct = {Key.of(describe_problem(call)): call for call in calls}
    sweeps = [Sweep(call, target) for call in distinct.values()]
    _run_step(sweeps, target, "tiles", Sweep.survey)
    _run_step([sweep for sweep in sweeps if not sweep.fault], target, "stages", Sweep.decide)
    return sweeps
