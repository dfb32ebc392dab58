"""The proof against the search of every state: they share no rule's code, and must never disagree."""

import random
from collections import Counter

from checker_protocols import damage, grown, multistage, ping_pong, small_multistage

from warploom.pipeline import check
from warploom.pipeline.checker.machine import Machine
from warploom.pipeline.checker.mutants import mutate, mutations
from warploom.pipeline.checker.program import Program
from warploom.pipeline.checker.proof import suspect_schedules
from warploom.pipeline.protocol import Protocol

RULES = {"stuck", "stale", "race", "missed", "unseen", "underflow", "bytes", "exited", "unfinished"}


def agreed_rule(protocol, label):
    """The rule that the proof's counterexample breaks, or None."""
    program = Program(protocol)
    machine, suspects = Machine(program), suspect_schedules(program)
    searched, replayed = machine.search(10**6), next(filter(None, map(machine.replay, suspects)), None)
    assert not searched.cut_off, label
    assert bool(searched.failure) == bool(suspects) == bool(replayed), label
    if not replayed:
        return None
    verdict = check(protocol)
    assert verdict.fault and verdict.cause in str(verdict), label
    assert not verdict.shortest or len(verdict.trace) == len(searched.failure.schedule), label
    return replayed.violation.rule


def test_on_random_protocols():
    rules = Counter()
    for seed in range(5000):
        rng = random.Random(seed)
        protocol = (grown if seed % 4 else small_multistage)(rng)
        for _ in range(rng.choice((0, 1, 1, 2))):
            damage(rng, protocol)
        rules[agreed_rule(protocol, f"seed {seed}")] += 1
    assert rules[None] > 1000
    assert {rule for rule in RULES if rules[rule] >= 20} == RULES


def test_on_mutants():
    originals = [multistage(lag=1), multistage(readers=2), multistage(blocks=2, slots=1, steps=2)]
    originals.append(ping_pong(slots=1, tiles=(2, 0, 1, 2), warps=1, blocks=1))
    mutants = [mutant for each in originals for mutation in mutations(each) if (mutant := mutate(each, mutation))]
    assert sum(agreed_rule(mutant, mutant.name) is not None for mutant in mutants) > 60


def test_a_doubt_that_does_not_replay_is_left_to_the_search():
    p = Protocol("surplus bytes")
    full, tile, role = p.barrier("full")[0], p.buffer("tile")[0], p.role("A")
    role.copy(tile, full, 16, step=0)
    role.arrive(full)
    role.wait(full, 1)  # passes only if the copy has landed, and so keeps the phase from ending
    role.read(tile, step=0)
    program = Program(p)
    assert [Machine(program).replay(schedule) for schedule in suspect_schedules(program)] == [None, None]
    assert check(p).fault == "lapped-phase"
    assert check(p, limit=1).fault == "cut-off"
