"""The pipeline planner: layouts, arrival counts and refusals."""

import random
from itertools import pairwise

import pytest

from warploom.pipeline.declare import Buffer, Pipeline, Ring, Role, Signal
from warploom.pipeline.emit import emit
from warploom.pipeline.plan import plan_pipeline

KIB = 1024
MATH, LOADER = Role("Math", 8, teams=2), Role("Loader", 4)
TILE = Buffer("TILE", 16 * KIB)


def pipeline(slot=(TILE,), roles=(MATH, LOADER), max_stages=16, **others):
    return Pipeline(roles, Ring("Stages", slot, roles[0], max_stages, peers="sharers"), **others)


def random_pipeline(seed):
    rng = random.Random(seed)

    def buffers(prefix, least):
        sizes = (rng.choice((rng.randint(0, 1500), rng.randint(1, 10) * KIB)) for _ in range(rng.randint(least, 3)))
        return tuple(Buffer(f"{prefix}{index}", size) for index, size in enumerate(sizes))

    return pipeline(
        (Buffer("FIRST", rng.randint(1, 8 * KIB)), *buffers("SLOT", 0)),
        max_stages=rng.choice((2, 5, 16, 1000)),
        buffers=buffers("FIXED", 0),
        signals=tuple(Signal(f"Signal{index}", MATH, rng.randint(1, 12)) for index in range(rng.randint(0, 3))),
        blocks_per_sm=rng.choice((1, 2)),
    )


def test_layouts_are_aligned_disjoint_and_as_deep_as_fits():
    for declared in map(random_pipeline, range(2000)):
        plan, ring = plan_pipeline(declared), declared.ring
        starts = [(plan.offsets[buffer.name], buffer.nbytes) for buffer in declared.buffers]
        for stage in range(plan.stages):
            starts += [(stage * plan.slot_bytes + plan.slot_offsets[b.name], b.nbytes) for b in ring.buffers]
        assert all(start % (KIB if nbytes >= KIB else 16) == 0 for start, nbytes in starts)
        assert all(barrier.offset % 8 == 0 for barrier in plan.barriers.values())
        starts += [(barrier.offset, 8 * barrier.copies) for barrier in plan.barriers.values()]
        spans = sorted((start, start + nbytes) for start, nbytes in starts if nbytes)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))

        budget = 228 * KIB // declared.blocks_per_sm - KIB
        assert spans[-1][1] <= plan.shared_bytes <= budget
        assert 2 <= plan.stages <= ring.max_stages
        assert plan.stages == ring.max_stages or plan.shared_bytes + plan.slot_bytes + 16 > budget


@pytest.mark.parametrize(
    ("storers", "arrivals", "copied"),
    [
        ((None, None), 1, 3 * KIB),
        ((LOADER, None), 1 + 4, 2 * KIB),
        ((LOADER, LOADER), 4, 0),
        ((LOADER, MATH), 4 + 4, 0),
    ],
)
def test_a_slot_is_full_after_one_arrival_for_tma_and_one_for_each_storing_warp(storers, arrivals, copied):
    plan = plan_pipeline(pipeline((Buffer("A", KIB, storers[0]), Buffer("B", 2 * KIB, storers[1]))))
    full = plan.barriers["Full"]
    assert (full.copies, full.arrivals, full.peers, plan.copied_bytes) == (plan.stages, arrivals, None, copied)


def test_other_barriers_count_one_teams_warps_from_each_peer():
    signals = Signal("Turns", MATH, 2), Signal("Free", LOADER, peers="splits"), Signal("Landed", None, 8)
    plan = plan_pipeline(pipeline(max_stages=3, signals=signals))
    counts = {name: (b.copies, b.arrivals, b.peers) for name, b in plan.barriers.items() if name != "Full"}
    assert counts == {
        "Empty": (3, 4, "sharers"),
        "Turns": (2, 4, None),
        "Free": (1, 4, "splits"),
        "Landed": (8, 1, None),
    }
    assert plan.threads == 384
    for barrier in plan.barriers.values():
        assert f"<{barrier.offset}, {barrier.copies}, {barrier.arrivals}>::init({barrier.peers or 1});" in emit(plan)


def sharing(math, loader, loader_warps=4):
    return pipeline(roles=(Role("Math", 8, registers=math), Role("Loader", loader_warps, registers=loader)))


def test_registers_may_be_shared_up_to_what_the_block_starts_with():
    assert plan_pipeline(sharing(232, 40)).launch_registers == 168


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (pipeline((Buffer("A", 114 * KIB),)), "2 slots of 116736 bytes and 0 more do not fit in 232448 bytes"),
        (pipeline(buffers=(Buffer("B", 200 * KIB),)), "16384 bytes and 204800 more do not fit in 232448"),
        (pipeline((Buffer("A", 57 * KIB),), blocks_per_sm=2), "58368 bytes .* 115712 bytes"),
        (pipeline(roles=(Role("Math", 32), LOADER)), "36 warps, but a block holds 32"),
        (sharing(240, 40), "want 66560 registers, but the block has 64512"),
        (sharing(232, 36), "multiple of 8"),
        (sharing(232, 0), "every role"),
        (sharing(200, 40, loader_warps=1), "whole warpgroups"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_numbers(declared, message):
    with pytest.raises(ValueError, match=message):
        plan_pipeline(declared)
