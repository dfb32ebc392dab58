"""That mutants are what they claim to be."""

import pytest
from checker_protocols import multistage, ping_pong

from warploom.pipeline import check
from warploom.pipeline.checker.mutants import DROPPED, EARLY, PARITY, WHY_HARMLESS, Mutation, mutate, try_mutants


@pytest.mark.parametrize(
    "protocol", [multistage(lag=1, readers=2, blocks=2), ping_pong()], ids=["multistage", "ping-pong"]
)
def test_all_five_kinds_are_made_and_caught(protocol):
    caught = try_mutants([protocol])
    assert {mutation.kind for mutation in caught} == set(WHY_HARMLESS)
    assert [str(mutation) for mutation in caught if not caught[mutation]] == []
    assert check(protocol).ok


def test_a_mutation_holds_at_every_execution_in_every_role_of_its_group():
    original = multistage(readers=2, blocks=2)
    mutant = mutate(original, Mutation(PARITY, 0, "wait", "full", "Consumer"))
    for old, new in zip(original.roles, mutant.roles, strict=True):
        changed = [a.kind for a, b in zip(old.actions, new.actions, strict=True) if a != b]
        assert changed == ["wait"] * 5 * (old.group == "Consumer")


def test_a_site_tells_two_lines_apart():
    mutant = mutate(multistage(blocks=2), Mutation(DROPPED, 0, "wait", "empty", "Producer", "drain"))
    assert [role.actions for role in mutant.roles] == [role.actions for role in multistage(blocks=2, drain=False).roles]


def test_an_early_release_moves_to_the_start_of_its_step():
    mutant = mutate(multistage(steps=2), Mutation(EARLY, 0, "arrive", "empty", "Consumer"))
    assert [action.kind for action in mutant.roles[1].actions] == ["wait", "arrive", "mma", "mma_wait"] * 2


def test_a_mutant_is_caught_if_any_scenario_shows_it():
    dropped = Mutation(DROPPED, 0, "wait", "empty", "Producer")
    assert not try_mutants([multistage(steps=2)])[dropped]
    assert try_mutants([multistage(steps=2), multistage(steps=3)])[dropped]
