"""Late reads, relays and roles beside others."""

import random

import pytest
import torch
from pipeline_zoo import KIB, barrier_events

from warploom import pipeline as pl

JOB, K, V = pl.Buffer("Job", 64), pl.Buffer("K", 16 * KIB), pl.Buffer("V", 16 * KIB)
LOADER, MATH = pl.Role("Loader"), pl.Role("Math", 4)


def late(math=MATH, planner=LOADER, **options):
    steps = pl.Steps(LOADER.loads(K), LOADER.loads(V), math.reads(K), math.reads(V, late=True))
    tiles = pl.Tiles(planner.writes(JOB), math.reads(JOB), steps, math.reads(JOB, late=True))
    return pl.Pipeline("late", tiles, **options).plan()


def events(plan, steps, role):
    (actions,) = (each.actions for each in plan.protocol(steps).roles if each.name == role)
    return [f"{kind} {barrier}[{slot}]" for kind, barrier, slot, _ in barrier_events(actions)]


def test_a_late_read_holds_its_slot_into_the_next_tile():
    assert events(late(), [1, 1], "Math warp 0") == [
        *("wait Job full[0]", "wait K full[0]", "arrive K empty[0]", "wait V full[0]"),
        *("wait Job full[1]", "wait K full[1]", "arrive K empty[1]", "wait V full[1]"),
        *("arrive V empty[0]", "arrive Job empty[0]", "arrive V empty[1]", "arrive Job empty[1]"),
    ]


def test_a_late_read_needs_a_second_stage():
    assert late().stages_of(JOB) == 2
    with pytest.raises(ValueError, match="needs 2"):
        late(max_stages=1)


def test_a_relay_goes_round_the_warpgroups():
    plan = late(pl.Role("Math", 12, relay=True))
    for warp, own, following in (0, 0, 1), (5, 1, 2), (11, 2, 0):
        turns = [event for event in events(plan, [2], f"Math warp {warp}") if "turn" in event]
        assert turns == [f"wait Math turn[{own}]", f"arrive Math turn[{following}]"] * 2


def test_a_role_beside_another_takes_no_warpgroup_of_its_own():
    math = pl.Role("Math", 8, registers=232)
    planner = pl.Role("Planner", 2, beside=LOADER)
    plan = late(math, planner)
    assert (plan.threads, plan.registers_of(math), plan.registers_of(planner)) == (384, 232, 40)
    assert ["Planner", "9-10", "1", "40"] in [line.split() for line in str(plan).splitlines()]
    with pytest.raises(ValueError, match="registers"):
        late(math, pl.Role("Planner", 2))


def test_a_host_that_forgets_the_roles_beside_it_does_not_compile():
    pipeline = late(planner=pl.Role("Planner", beside=LOADER)).pipeline
    source = "void run(const Arguments& a) { start_pipeline(); if (Loader::is_mine()) Loader::run([] {}%s); }"
    pl.Kernel("hosting", source % ", [] {}", {"x": torch.float32}, pipeline=pipeline).compile()
    with pytest.raises(RuntimeError, match="roles are beside this one"):
        pl.Kernel("forgetful", source % "", {"x": torch.float32}, pipeline=pipeline).compile()


@pytest.mark.parametrize("seed", range(20))
def test_any_tiles_pass_the_checker(seed):
    rng = random.Random(seed)
    warps = rng.choice([4, 8, 12])
    math = pl.Role("Math", warps, relay=warps > 4 and rng.random() < 0.7)
    plan = late(math, rng.choice([LOADER, pl.Role("Planner", 2, beside=LOADER)]), max_stages=rng.randint(2, 4))
    verdict = pl.check(plan.protocol([rng.choice([0, 0, 1, 1, 2, 5]) for _ in range(rng.randint(0, 8))]))
    assert verdict.ok, verdict


def filled(*reads):
    return pl.Pipeline("bad", pl.Tiles(pl.Steps(LOADER.loads(K), LOADER.loads(V), *reads))).plan()


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: filled(MATH.reads(K, late=True), MATH.reads(V)), "one read and then one late read"),
        (lambda: filled(MATH.reads(K, V, late=True)), "one read and then one late read"),
        (lambda: filled(MATH.reads(K, in_flight=1), MATH.reads(V, late=True)), "neither teams nor in_flight"),
        (lambda: late(pl.Role("Math", 8, teams=2)), "neither teams nor in_flight"),
        (lambda: pl.Role("Math", 4, relay=True), "two or more whole warpgroups"),
        (lambda: pl.Role("Math", 8, teams=2, relay=True), "one team"),
        (lambda: late(planner=pl.Role("Planner", beside=pl.Role("Absent"))), "must be in the pipeline"),
        (lambda: late(planner=pl.Role("Planner", registers=48, beside=LOADER)), "as many registers"),
        (lambda: pl.Role("Planner", beside="Loader"), "must be a Role"),
        (lambda: pl.Role("Planner", 4, relay=False, teams=2, beside=LOADER), "neither teams nor a relay"),
    ],
)
def test_what_the_model_cannot_follow_is_refused(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare()
