"""Each kind of fault, on the smallest protocol that has it, and the correct protocol next to it."""

import json
import subprocess
import sys

import pytest
from checker_protocols import multistage, ping_pong

from warploom.pipeline import check
from warploom.pipeline.checker.diagnosis import FIXES
from warploom.pipeline.protocol import MAX_BYTES, Protocol


def fault(protocol):
    proved, searched = check(protocol), check(protocol, exhaustive=True)
    assert (proved.fault, len(proved.trace)) == (searched.fault, len(searched.trace))
    return proved.fault


def pair(arrivals=1, blocks=1):
    p = Protocol("pair", blocks)
    return p, p.barrier("full", arrivals)[0], p.buffer("tile")[0], p.role("A"), p.role("B", blocks - 1)


@pytest.mark.parametrize(
    "options", [{}, {"steps": 0}, {"slots": 1}, {"lag": 1}, {"readers": 2}, {"blocks": 2, "steps": 2, "slots": 1}]
)
def test_correct_rings_pass(options):
    assert fault(multistage(**options)) is None


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"made": 1}, "unmade-barrier", "empty[1] and full[1] are used but were never made: empty has 1 slot"),
        ({"first_parity": 0}, "fresh-parity", "Producer on empty[0] and Consumer on full[0]"),
        ({"swapped": ["producer", "consumer"]}, "self-wait", "full[0] is waited on by Producer, but only it signals"),
        ({"swapped": ["producer"]}, "self-wait", "full[0] is waited on by Producer, but only it signals"),
        ({"swapped": ["consumer"]}, "self-wait", "empty[0] is waited on by Consumer, but only it signals"),
        ({"swapped": ["consumer"], "readers": 2}, "self-wait", "Consumer 0 and Consumer 1, but only they signal"),
    ],
)
def test_each_tutorial_fault_alone_has_its_own_diagnosis(options, kind, words):
    verdict = check(multistage(**options))
    assert verdict.fault == kind
    assert words in str(verdict)
    assert f"To mend: {FIXES[kind]}" in str(verdict)


def test_the_tutorial_is_mended_one_diagnosis_at_a_time():
    mistakes = {"made": 1, "swapped": ["producer", "consumer"], "first_parity": 0}
    for kind, mistake in [("unmade-barrier", "made"), ("self-wait", "swapped"), ("fresh-parity", "first_parity")]:
        assert check(multistage(**mistakes)).fault == kind
        del mistakes[mistake]
    assert check(multistage(**mistakes)).ok


def test_a_barrier_of_another_protocol_was_never_made():
    p, _, _, a, _ = pair()
    a.wait(Protocol("other").barrier("stray")[0], 1)
    assert "no barrier called stray" in check(p).cause


def test_other_deadlocks_are_not_blamed_on_the_tutorial_faults():
    assert fault(multistage(slots=1, lag=1)) == "deadlock"
    p, full, _, a, b = pair(arrivals=2)
    a.arrive(full)
    b.wait(full, 0)
    assert fault(p) == "deadlock"
    assert "B waits on full[0], whose phase of parity 0 lacks 1 arrival; nothing is left" in check(p).cause


@pytest.mark.parametrize(("expected", "kind"), [(32, None), (48, "deadlock"), (16, "deadlock")])
def test_bytes_may_land_before_they_are_expected_but_must_add_up(expected, kind):
    p, full, tile, a, b = pair()
    other = p.buffer("other")[0]
    a.copy(tile, full, 16, step=0)
    a.copy(other, full, 16, step=0)
    b.expect(full, expected)
    b.wait(full, 0)
    b.mma(tile, other, step=0)
    b.mma_wait()
    assert check(p).fault == kind
    assert check(p, exhaustive=True).ok == (kind is None)


def test_a_role_cannot_read_its_own_copy_without_waiting():
    p, full, tile, a, _ = pair()
    a.expect(full, 16)
    a.copy(tile, full, 16, step=0)
    a.read(tile, step=0)
    a.wait(full, 0)
    assert fault(p) == "early-read"
    a.actions[-2:] = a.actions[:-3:-1]
    assert fault(p) is None


@pytest.mark.parametrize(("steps", "kind"), [((0, 1), None), ((1, 0), "wrong-step")])
def test_each_operand_of_an_mma_has_its_own_step(steps, kind):
    p, _, tile, a, _ = pair()
    other = p.buffer("other")[0]
    a.write(tile, step=0)
    a.write(other, step=1)
    a.mma(tile, other, steps=steps)
    a.mma_wait()
    assert fault(p) == kind


def test_a_release_under_an_unfinished_group_is_an_overwrite():
    assert fault(multistage(early=True)) == "overwrite"
    verdict = check(multistage(early=True))
    assert verdict.shortest
    assert verdict.trace[-1] == "Producer starts a copy of step 2 into tile[0]"
    assert not any("lands in tile[1]" in line for line in verdict.trace)


@pytest.mark.parametrize(("overlap", "waits", "kind"), [(0, 0, None), (1, 1, None), (1, 0, "overwrite")])
def test_buffers_that_share_bytes_must_take_turns(overlap, waits, kind):
    p, free, tile, a, b = pair()
    scratch = p.buffer("scratch", 2)
    if overlap:
        p.overlap(p.buffers["tile"], scratch)
    a.write(tile, step=0)
    a.read(tile, step=0)
    a.arrive(free)
    if waits:
        b.wait(free, 0)
    b.write(scratch[1], step=0)
    assert fault(p) == kind


def test_a_write_destroys_what_an_overlapping_buffer_held():
    p, _, tile, a, _ = pair()
    p.overlap(p.buffers["tile"], scratch := p.buffer("scratch"))
    a.write(tile, step=0)
    a.write(scratch[0], step=0)
    a.read(tile, step=0)
    assert fault(p) == "overwrite"


@pytest.mark.parametrize("looks", [False, True])
def test_a_waiter_can_be_lapped(looks):
    p, full, _, a, b = pair()
    a.arrive(full)
    if looks:
        a.wait(full, 0)
    a.arrive(full)
    b.wait(full, 0)
    assert fault(p) == "lapped-phase"
    assert ("would have passed" if looks else "before anyone has seen") in check(p).cause


def test_teams_without_turns_wait_a_lap_early():
    assert check(ping_pong()).ok
    assert check(ping_pong(turns=False)).fault == "early-read"


def test_counts_stay_in_the_hardware_range():
    p, full, _, a, _ = pair(arrivals=2)
    a.arrive(full, 3)
    assert fault(p) == "extra-arrival"
    p, full, tile, a, b = pair(arrivals=2)
    for role, buffer in ((a, tile), (b, p.buffer("other")[0])):
        role.expect(full, MAX_BYTES)
        role.copy(buffer, full, MAX_BYTES, step=0)
        role.wait(full, 0)
    assert fault(p) == "byte-range"


@pytest.mark.parametrize("touch", ["arrive", "copy", "write"])
@pytest.mark.parametrize("stays", [False, True])
def test_a_block_must_outlive_what_peers_do_to_it(touch, stays):
    p, full, tile, a, b = pair(arrivals=1 if touch == "copy" else 2, blocks=2)
    if touch == "copy":
        a.copy(tile, full, 16, step=0, blocks=[1])
    else:
        if touch == "write":
            a.write(tile, step=0, block=1)
        a.arrive(full, block=1)
    b.expect(full, 16 * (touch == "copy"))
    if stays:
        b.wait(full, 0)
    assert fault(p) == (None if stays else "early-exit")


def test_a_block_must_outlive_its_own_copies_and_groups():
    p, full, tile, a, _ = pair()
    a.expect(full, 16)
    a.copy(tile, full, 16, step=0)
    assert fault(p) == "early-exit"
    a.wait(full, 0)
    assert fault(p) is None
    a.mma(tile, step=0)
    assert fault(p) == "early-exit"


def test_a_long_trace_is_folded_and_not_called_the_shortest():
    verdict = check(multistage(blocks=4, readers=4, steps=9, slots=4, drain=False), limit=1000)
    assert (verdict.fault, verdict.shortest) == ("early-exit", False)
    assert len(verdict.trace) > 100 > 25 > len(str(verdict).splitlines())
    assert "folded" in str(verdict) and "The shortest" not in str(verdict)
    assert json.loads(json.dumps(verdict.as_dict()))["trace"] == list(verdict.trace)


def test_a_search_that_is_cut_off_is_no_success():
    verdict = check(multistage(), exhaustive=True, limit=10)
    assert (verdict.ok, bool(verdict), verdict.fault) == (False, False, "cut-off")


def test_a_full_size_protocol_needs_no_search_and_states_its_bounds():
    assert check(ping_pong(slots=16, tiles=(33, 0, 5, 1), blocks=8), limit=1).ok
    assert "Bounds: 5 steps (1 block, 2 roles, 35 actions)." in str(check(multistage()))


def test_the_checker_needs_no_torch():
    code = "import sys, warploom.pipeline.checker.mutants; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
