"""What the planner derives from a declaration, and what it refuses."""

import random
from itertools import combinations

import pytest
import torch
from pipeline_zoo import BASE, EVERYTHING, EXTRA, KIB, LAST, LOADER, MATH, PART, RESULT, STORER

import warploom as wl
from warploom import pipeline as pl

A, B, C = (pl.Buffer(name, 16 * KIB) for name in "ABC")
P, Q = pl.Role("P"), pl.Role("Q", 4)
PAIR = pl.Peers("pair", 2)


def barriers(plan):
    return {
        made.name: (made.slots, made.arrivals, made.peers and made.peers.name)
        for made in plan._memory.barriers.values()
    }


def test_barriers_stages_and_registers_follow_from_the_declaration():
    plan = EVERYTHING.plan()
    assert [plan.stages_of(buffer) for buffer in (BASE, PART, EXTRA, RESULT, LAST)] == [1, 7, 2, 1, 1]
    assert barriers(plan) == {
        "Base full": (1, 1, None),
        "Base empty": (1, 4, None),
        "Part full": (7, 1, None),
        "Part empty": (7, 8, "pair"),
        "Extra full": (2, 1, None),
        "Extra empty": (2, 4, None),
        "Result full": (1, 4, None),
        "Result empty": (1, 4, None),
        "Last full": (1, 1, None),
        "Last free": (1, 12, None),
        "Math turn": (2, 4, None),
    }
    assert (plan.threads, [plan.registers_of(role) for role in (MATH, STORER, LOADER)]) == (512, [216, 40, 40])
    assert all(pl.check(protocol).ok for protocol in plan.protocols())


def test_a_plan_prints_as_tables():
    lines = [
        line.split()
        for line in str(wl.pipeline.Pipeline("two", pl.Steps(P.loads(A, B), Q.reads(A, B))).plan()).splitlines()
    ]
    assert lines[0] == ["two:", "160", "threads,", "229488", "bytes", "of", "shared", "memory"]
    assert ["Q", "0-3", "1", "255"] in lines
    assert ["B", "16384", "7", "16384", "32768", "each", "step", "P", "loads", "Q", "-"] in lines
    assert ["A+B", "full", "7", "229376", "1", "32768", "Q", "0"] in lines
    assert ["A+B", "empty", "7", "229432", "4", "0", "P", "1"] in lines


def test_memory_is_reused_only_where_that_gains_a_stage():
    def plan(**options):
        return pl.Pipeline("p", pl.Steps(P.loads(A), Q.reads(A)), Q.keeps(B), **options).plan()

    assert (plan().stages, "B free" in barriers(plan())) == (8, False)
    assert (plan(max_stages=16).stages, "B free" in barriers(plan(max_stages=16))) == (14, True)
    assert plan(max_stages=16, blocks_per_sm=2).stages == 7
    assert plan(max_stages=16, reserve=4 * KIB).stages == 13


def test_protocols_cycle_through_all_stages_twice_and_include_empty_tiles():
    protocols = EVERYTHING.plan().protocols()
    assert "[8, 0, 1, 7, 1]" in protocols[0].bounds
    waits = [
        a.barrier for role in protocols[0].roles if role.name == "Loader" for a in role.actions if a.kind == "wait"
    ]
    assert all(
        waits.count(slot) >= 4 for name in ("Base", "Part", "Extra") for slot in protocols[0].barriers[f"{name} empty"]
    )


def random_pipeline(rng):
    roles = [pl.Role(f"R{i}", rng.choice([1, 2, 4])) for i in range(3)]
    peers, count = pl.Peers("peers", (1, rng.choice([2, 3]))), iter(range(99))

    def flows(cast, outer=()):
        """Uses for one level, and the buffers that inner loops may read."""
        uses, buffers = [], []
        for _ in range(rng.randint(1, 2)):
            buffer, writer = pl.Buffer(f"B{next(count)}", rng.choice([48, 4000, 20 * KIB, 30 * KIB])), rng.choice(cast)
            shared = peers if writer.teams == 1 and rng.random() < 0.4 else None
            uses.append(writer.loads(buffer, shared_by=shared) if rng.random() < 0.6 else writer.writes(buffer))
            buffers.append(buffer)
        for buffer in buffers:
            for reader in rng.sample(cast, rng.randint(1, 2)):
                also = rng.sample([*outer, *buffers], 1) if rng.random() < 0.4 else []
                uses.append(reader.reads(*{buffer, *also}, in_flight=rng.choice([0, 0, 1, 2])))
        return uses, buffers

    phases, once = [], []
    for phase in range(rng.randint(1, 3)):
        kind = rng.choice(["once", "steps", "tiles", "tiles", "sent", "kept"])
        if kind == "once":
            uses, buffers = flows(roles)
            phases += uses
            once += buffers
        elif kind == "steps":
            phases.append(pl.Steps(*flows(roles, once)[0]))
        elif kind == "tiles":
            cast = [*roles, pl.Role(f"T{phase}", 6, teams=rng.choice([2, 3]))]
            before, held = flows(cast)
            phases.append(pl.Tiles(*before, pl.Steps(*flows(cast, held)[0]), *flows(cast)[0] * rng.randint(0, 1)))
        else:
            buffer = pl.Buffer(f"B{next(count)}", 60 * KIB)
            role = rng.choice(roles)
            phases += (
                [role.keeps(buffer)]
                if kind == "kept"
                else [role.sends(buffer, among=peers), rng.choice(roles).reads(buffer)]
            )
    return pl.Pipeline("random", *phases, max_stages=rng.choice([3, 5]))


def test_random_declarations_give_sound_layouts_and_protocols():
    planned = reusing = 0
    for seed in range(250):
        try:
            plan = random_pipeline(random.Random(seed)).plan()
        except ValueError as error:
            assert "bytes of shared memory" in str(error) or "has teams, cannot fill any" in str(error), seed
            continue
        memory = plan._memory
        planned, reusing = planned + 1, reusing + any(memory.reuses.values())
        assert plan.shared_bytes <= 227 * KIB
        for buffer, channel in plan._flow.channel_of.items():
            alignment = 1024 if buffer.nbytes >= 1024 else 128
            assert (
                (memory.spans[channel].start + memory.offset_in_stage[buffer]) % alignment
                == memory.stage_bytes[channel] % alignment
                == 0
            )
        for a, b in combinations(plan._flow.channels, 2):
            if memory.spans[a].start < memory.spans[b].stop and memory.spans[b].start < memory.spans[a].stop:
                assert a in memory.reuses[b] or b in memory.reuses[a], seed
        assert min((made.offset for made in memory.barriers.values()), default=plan.shared_bytes) >= max(
            s.stop for s in memory.spans.values()
        )
        for protocol in plan.protocols():
            assert (verdict := pl.check(protocol)).ok, f"seed {seed}\n{plan}\n{verdict}"
    assert planned > 150
    assert reusing > 20


def steps(*uses, **options):
    return pl.Pipeline("p", pl.Steps(*uses), **options)


def through(buffer, reader=Q, **options):
    return steps(P.loads(buffer), reader.reads(buffer), **options)


TEAMS = pl.Role("T", 8, teams=2)
REFUSED = {
    r"need 245792 bytes .*Big 2 x 122880.* has 232448": lambda: through(pl.Buffer("Big", 120 * KIB)),
    r"loads 1048576 bytes .* at most 1048575": lambda: through(pl.Buffer("Big", 1024 * KIB)),
    r"need 81920 registers .*R 384 threads x 200.* has 65536": lambda: through(A, pl.Role("R", 12, registers=200)),
    "take 33 warps": lambda: through(A, pl.Role("R", 32)),
    "clusters of at least 16 blocks": lambda: steps(
        P.loads(A, shared_by=pl.Peers("a", 4)), P.loads(B, shared_by=pl.Peers("b", 4)), Q.reads(A), Q.reads(B)
    ),
    "with 2 groups in flight it needs 3": lambda: steps(P.loads(A), Q.reads(A, in_flight=2), max_stages=2),
    "Q reads A, but nothing fills it": lambda: steps(Q.reads(A)),
    "nothing reads A": lambda: steps(P.loads(A)),
    "Q reads A before P has filled it": lambda: steps(Q.reads(A), P.loads(A)),
    "A is filled twice": lambda: steps(P.loads(A), Q.writes(A), Q.reads(A)),
    "outside the loop that fills it": lambda: pl.Pipeline("p", pl.Steps(P.loads(A)), Q.reads(A)),
    "two different loops": lambda: pl.Pipeline("p", P.writes(A), pl.Steps(Q.writes(A), Q.reads(A))),
    "A is kept by a role": lambda: steps(P.keeps(A), Q.reads(A)),
    "sent only once": lambda: steps(Q.sends(A, among=PAIR), Q.reads(A)),
    "must be in one Tiles loop": lambda: through(A, TEAMS),
    "cannot load buffers that peers share": lambda: pl.Pipeline(
        "p", pl.Tiles(TEAMS.loads(A, shared_by=PAIR), Q.reads(A))
    ),
    "so T, which has teams, cannot fill any": lambda: pl.Pipeline(
        "p", pl.Tiles(TEAMS.writes(A), P.loads(B, shared_by=PAIR), Q.reads(A, B))
    ),
    "A.B are read together, so the same peers": lambda: steps(
        P.loads(A, shared_by=PAIR), P.loads(B, shared_by=pl.Peers("other", 2)), Q.reads(A, B)
    ),
    "must have the same number of stages": lambda: steps(
        P.loads(*(pair := [pl.Buffer(f"S{n}", 16, stages=n) for n in (2, 3)])), Q.reads(*pair)
    ),
    "P.loads names A twice": lambda: P.loads(A, A),
    "Odd of 100 bytes, but TMA moves multiples of 16": lambda: P.loads(pl.Buffer("Odd", 100)),
    "kept by a role, so it cannot have 2 stages": lambda: steps(P.keeps(pl.Buffer("Own", 16, stages=2))),
    "'float', which is a C.. keyword": lambda: pl.Buffer("float", 16),
    "pipeline must be a Pipeline": lambda: pl.Plan("p"),
    "steps must be a list": lambda: through(A).plan().protocol(iter([1, 2])),
    "peers must map names to sizes": lambda: through(A).plan().protocol([1], 2),
    "name cannot be A": lambda: pl.Kernel("A", "", {"x": torch.float32}, pipeline=through(A)),
    "includes mine.h": lambda: pl.Kernel("k", '#include "mine.h"', {"x": torch.float32}, threads=32),
    "cooperative must be True or": lambda: pl.Kernel("k", "", {"x": torch.float32}, threads=32, cooperative="no"),
    "two different things are named A": lambda: steps(P.loads(A, pl.Buffer("A", 16)), Q.reads(A)),
    "name must be a letter followed by": lambda: pl.Buffer("a; b", 16),
    "nbytes of A must be at least 1": lambda: pl.Buffer("A", 0),
    "do not divide into 3 teams": lambda: pl.Role("R", 4, teams=3),
    "sizes of many must be from 1 to 8": lambda: pl.Peers("many", 9),
    "takes one or more Buffers": lambda: P.loads("A"),
    "Steps holds only what roles do": lambda: pl.Steps(pl.Steps(P.loads(A))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_give_the_cause_and_the_numbers(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]().plan()
