"""The search behind `warploom tune`: a broad heat, a heat of the leaders with shallower rings, and a final race."""

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from warploom.bench import Refusal, one_line, progress
from warploom.bench.track import Track, open_track
from warploom.gemm import cost, menu
from warploom.gemm.problem import Problem
from warploom.gemm.tiles import Tiling
from warploom.gemm.tuning.entry import Choice, Key
from warploom.ops.linear.call import Call
from warploom.ops.linear.plan import describe_problem, plan_tiling
from warploom.runtime.cache import fetch
from warploom.runtime.compiler import CompilerError, Kernel
from warploom.runtime.target import Target


class Heat(NamedTuple):
    name: str
    reading: float  # microseconds
    rounds: int


TILES, STAGES, FINAL = Heat("tiles", 600, 3), Heat("stages", 1500, 5), Heat("final", 5000, 15)
FEWEST, MOST = 12, 64  # candidates in the first heat
HEAT_MICROSECONDS, CALLS_EACH = 600_000, 12  # its GPU time, and the fewest calls that a candidate takes of that
HOPELESS = 2.0  # times the least predicted time
LEADERS, DEEPENED, FINALISTS = 6, 3, 4
LEAST_GAIN = 0.01  # however steady the readings: another day or another card of the model differs by as much


@dataclass
class Candidate:
    predicted: float
    microseconds: dict[str, float] = field(default_factory=dict)  # by heat; comparable only within one
    fault: str | None = None


def shortlist(problem: Problem, device: Target) -> list[Tiling]:
    """The cost model's choice, each tile's most promising tiling, and then the most promising of the rest."""
    every = [t for variant in menu.tunable_variants(problem) for t in menu.tilings_of(problem, variant, device)]
    predicted = {tiling: cost.predict(problem, tiling, device) for tiling in every}
    least = min(predicted.values())
    ranked = sorted(every, key=predicted.__getitem__)
    ranked = [t for place, t in enumerate(ranked) if place < FEWEST or predicted[t] <= HOPELESS * least]
    best_of_tile = {tiling.variant: tiling for tiling in reversed(ranked)}
    firsts = [tiling for tiling in ranked if best_of_tile[tiling.variant] == tiling]
    room = max(FEWEST, min(MOST, int(HEAT_MICROSECONDS / (CALLS_EACH * least))))
    return list(dict.fromkeys([cost.choose(problem, device), *ranked[: FEWEST // 2], *firsts, *ranked]))[:room]


def shallower(problem: Problem, tiling: Tiling, device: Target) -> list[Tiling]:
    """Fewer stages leave room for more staging, or for the next kernel to move in early."""
    choice = Choice.of(tiling)
    depths = {choice.stages - 1, choice.stages * 2 // 3, choice.stages // 2, choice.stages // 3}
    found = (choice._replace(stages=depth).tiling(problem, device) for depth in sorted(depths))
    return [tiling for tiling in found if tiling]


class Sweep:
    """One problem's search, and what it has found."""

    def __init__(self, call: Call, device: Target) -> None:
        self.call, self.device, self.problem = call, device, describe_problem(call)
        self.key, self.untuned = Key.of(self.problem), cost.choose(self.problem, device)
        self.entrants = shortlist(self.problem, device)  # of the next heat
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

    def _admit(self, track: Track) -> list[Tiling]:
        for tiling in self.entrants:
            candidate = self.candidates.setdefault(tiling, Candidate(cost.predict(self.problem, tiling, self.device)))
            candidate.fault = track.enter(tiling)
        if fault := self.candidates[self.untuned].fault:
            raise Refusal(f"the cost model's own choice failed: {fault}")
        return [tiling for tiling in self.entrants if not self.candidates[tiling].fault]

    def _race(self, track: Track, tilings: Sequence[Tiling], heat: Heat) -> dict[Tiling, list[float]]:
        """Each one's readings, fastest first."""
        readings = track.race(tilings, heat.reading, heat.rounds)
        for tiling, values in readings.items():
            self.candidates[tiling].microseconds[heat.name] = statistics.median(values)
        return dict(sorted(readings.items(), key=lambda item: statistics.median(item[1])))

    def survey(self, track: Track) -> None:
        leaders = list(self._race(track, self._admit(track), TILES))[:LEADERS]
        others = [other for leader in leaders[:DEEPENED] for other in shallower(self.problem, leader, self.device)]
        self.entrants = list(dict.fromkeys([self.untuned, *leaders, *others]))

    def decide(self, track: Track) -> None:
        leaders = list(self._race(track, self._admit(track), STAGES))[:FINALISTS]
        readings = self._race(track, list(dict.fromkeys([self.untuned, *leaders])), FINAL)
        self.best = next(iter(readings))
        # Ratios within a round cancel the clock's drift. This is about 2.5 standard errors of their median.
        ratios = [untuned / best for untuned, best in zip(readings[self.untuned], readings[self.best], strict=True)]
        low, _, high = statistics.quantiles(ratios)
        self.noise = max(LEAST_GAIN, 2.3 * (high - low) / math.sqrt(len(ratios)))


def _try_to_compile(kernel: Kernel) -> None:
    with contextlib.suppress(CompilerError):  # its candidates meet the error again, and report it
        fetch(kernel, on_miss="compile")


def _compile(sweeps: Iterable[Sweep]) -> None:
    plans = (plan_tiling(sweep.problem, tiling) for sweep in sweeps for tiling in sweep.entrants)
    kernels = {launch.kernel for plan in plans for launch in plan.launches}
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        progress(f"Compiling what the cache lacks of {len(kernels)} kernels ...")
        for done, _ in enumerate(pool.map(_try_to_compile, kernels), 1):
            if done % 20 == 0:
                progress(f"[{done}/{len(kernels)}] kernels ready")
    finally:
        pool.shutdown(cancel_futures=True)


def _run_step(sweeps: Sequence[Sweep], label: str, step: Callable[[Sweep, Track], None]) -> None:
    """All the problems take each step together, so that its kernels compile side by side."""
    _compile(sweeps)
    for index, sweep in enumerate(sweeps, 1):
        progress(f"[{index}/{len(sweeps)}] {label} of {sweep.key}: {len(sweep.entrants)} candidates")
        try:
            with open_track(sweep.call) as track:
                step(sweep, track)
        except (Refusal, RuntimeError) as error:  # one failure must not cost the rest of a long run
            sweep.fault = one_line(error)


def tune(calls: Iterable[Call], device: Target) -> list[Sweep]:
    """One sweep for each key among the calls, whose tensors give only layouts and may be on the meta device."""
    distinct = {Key.of(describe_problem(call)): call for call in calls}
    sweeps = [Sweep(call, device) for call in distinct.values()]
    _run_step(sweeps, "tiles", Sweep.survey)
    _run_step([sweep for sweep in sweeps if not sweep.fault], "stages and final race", Sweep.decide)
    return sweeps
