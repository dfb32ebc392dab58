"""The model of the collectives' protocols: what it covers, what it catches, and that one run stands for all."""

import random
import re
from itertools import pairwise, permutations
from pathlib import Path

import pytest

from warploom.comm.kernels import plan
from warploom.comm.protocols import _FIXES, Collective, kernels
from warploom.comm.protocols.memory import Fault
from warploom.comm.protocols.mutants import MUTANTS, Mutant, planted
from warploom.comm.protocols.run import Run, Scenario
from warploom.comm.protocols.scenarios import WORLDS, disagreeing, mixed, repeated
from warploom.comm.protocols.world import DIRECT_KERNELS, KERNELS, Call

DEVICE = Path(plan.__file__).parent
BY_NAME = {mutant.name: mutant for mutant in MUTANTS}


class Shuffled(Run):
    """Any order, with blocks that run far ahead. Aborts arrive at once, and a wait may time out though all is well."""

    def __init__(self, scenario, seed, code=kernels, impatience=0.0):
        super().__init__(scenario, code)
        self.random, self.impatience = random.Random(seed), impatience

    def _turn(self):
        for own in self.ranks:
            own.aborted |= own.abort_pending
        if self.asleep and self.random.random() < 0.2:
            why = kernels.TIMEOUT if self.random.random() < self.impatience else kernels.POLL
            self.ready.extend((task, why) for task in self.asleep.pop(self.random.choice(list(self.asleep))))
        self.ready.rotate(1 if self.random.random() < 0.8 else self.random.randrange(len(self.ready)))
        super()._turn()


def fault_of(run):
    try:
        run.run()
    except Fault as fault:
        return fault.kind
    return None


def first_failure(kernel, mutant):
    return next(verdict for verdict, _ in Collective(kernel).check(planted(mutant)) if not verdict)


def test_every_kernel_that_talks_to_its_peers_is_modelled():
    shipped = {
        name for path in DEVICE.glob("*.cuh") for name in re.findall(r"__global__ .*void (\w+)\(", path.read_text())
    }
    assert shipped - {"amax"} == {getattr(kernels, name).__name__ for name in KERNELS} | {"nvls"}


def test_the_constants_that_the_device_code_derives_are_the_models():
    assert re.search(r"\bSLOTS = (\d+) \* SLICES", (DEVICE / "ring.cuh").read_text())[1] == str(
        kernels.SLOTS // plan.SLICES
    )
    assert re.search(r"calls % (\w+)", (DEVICE / "block_comm.cuh").read_text())[1] in ("HALVES", str(kernels.HALVES))


@pytest.mark.parametrize("ranks", WORLDS)
def test_every_ordered_pair_follows_on_a_grid_that_grows_and_on_one_that_shrinks(ranks):
    runs = [scenario.calls[0] for kernel in KERNELS for scenario in mixed(kernel, ranks)]
    pairs = {(a.kernel, b.kernel, a.blocks, b.blocks) for calls in runs for a, b in pairwise(calls)}
    assert {pair[:2] for pair in pairs} == set(permutations(KERNELS, 2))
    for grids in ((1, 2), (2, 1), (2, 2)):
        assert pairs >= {(*pair, *grids) for pair in permutations(set(KERNELS) - {"barrier"}, 2)}


@pytest.mark.parametrize("kernel", DIRECT_KERNELS)
def test_every_choice_of_direct_ranks_is_run(kernel):
    assert len({scenario.calls[0][0].direct for scenario in repeated(kernel, 3)}) == 8


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernel_passes_and_other_schedules_agree(kernel):
    assert [verdict.fault for verdict, _ in Collective(kernel).check()] == [None] * 8
    for family in (repeated, mixed, disagreeing):
        for seed, scenario in enumerate(each for ranks in WORLDS for each in family(kernel, ranks)):
            assert fault_of(Shuffled(scenario, seed)) is None, (seed, str(scenario))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_timeout_at_any_moment_leaves_no_wrong_result_unpoisoned(kernel):
    scenarios, poisoned = [each for ranks in WORLDS for each in repeated(kernel, ranks)], 0
    for seed in range(60):
        run = Shuffled(scenarios[seed % len(scenarios)]._replace(stall=(0, 1 << 30)), seed, impatience=0.2)
        for rank in range(run.world):
            run._launch(rank, 0)
        run._settle()  # which judges each result
        poisoned += any(own.poisoned for own in run.ranks)
    assert poisoned >= 20


@pytest.mark.parametrize(
    ("name", "kernel", "fault"),
    [
        ("one half instead of two", "barrier", "overwrite"),
        ("Lamport buffer not cleared", "one_shot", "overwrite"),
        ("no fence before the handshake", "all_gather", "early-read"),
        ("no closing barrier", "two_shot", "early-read"),
        ("only the rank's own rounds", "all_to_all", "wrong-result"),
        ("epoch not kept between calls", "ring", "stale-flag"),
        ("no wait for freed", "ring", "overwrite"),
        ("too few slots", "ring", "deadlock"),
        ("overflow not passed on", "nvls", "split-overflow"),
        ("no abort on a disagreement", "one_shot", "no-alarm"),
        ("abort before every message is in", "ring", "false-alarm"),
        ("peers not told of an abort", "all_to_all", "deadlock"),
        ("no timeout", "two_shot", "deadlock"),
        ("no last check of the abort flag", "reduce_scatter", "wrong-result"),
    ],
)
def test_a_planted_bug_shows_as_its_fault(name, kernel, fault):
    verdict = first_failure(kernel, BY_NAME[name])
    assert (verdict.fault, verdict.mend) == (fault, _FIXES[fault])
    assert f"{len(verdict.trace)}. {verdict.trace[-1]}" in str(verdict) and "On rank" in verdict.cause


@pytest.mark.parametrize(
    ("name", "call", "count", "fault"),
    [
        ("no closing barrier", Call("all_gather", 1, 1, direct=(0, 1)), 1, "outside-call"),
        ("Lamport buffer not cleared", Call("one_shot", 1, 1), 2, "not-vacant"),
    ],
)
def test_a_bug_that_changes_no_result_in_this_schedule_is_still_found(name, call, count, fault):
    assert fault_of(Run(Scenario(((call,) * count,) * 2), planted(BY_NAME[name]))) == fault


def test_an_overflow_that_only_a_slow_waiter_would_miss_is_found():
    """The barrier after staging sends no bit. Only a rank that has yet to see the barrier before it loses anything."""
    forgetful = Mutant("", (), "self.overflows, release", "self.overflows if self.epoch % 2 else frozenset(), release")
    with pytest.raises(Fault, match="can miss a store"):
        Run(Scenario(((Call("two_shot", 9, 1),),) * 2), planted(forgetful)).run()


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_whether_a_scenario_fails_does_not_depend_on_the_schedule(mutant):
    code = planted(mutant)
    for seed, scenario in enumerate(each for ranks in WORLDS for each in repeated(mutant.kernels[0], ranks)):
        assert bool(fault_of(Shuffled(scenario, seed, code))) == bool(fault_of(Run(scenario, code))), str(scenario)
