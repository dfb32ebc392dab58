"""What a protocol records, and what it refuses."""

import re

import pytest

from warploom.pipeline import check
from warploom.pipeline.protocol import Action, Protocol, Slot


def test_actions_are_plain_records_that_compare_without_their_site():
    p = Protocol("p", blocks=2)
    full, role = p.barrier("full", slots=2), p.role("A", 1)
    role.wait(full[1], 0, site="drain")
    role.arrive(full[0], 2, block=0)
    assert role.actions == [Action("wait", Slot("full", 1), 0, (1,)), Action("arrive", Slot("full", 0), 2, (0,))]
    assert list(full) == [full[0], full[1]]


REFUSALS = {
    "blocks must be from 1 to 16, not 17": lambda p, r, full, tile: Protocol("p", 17),
    "arrivals of b must be from 1 to 1048575, not 0": lambda p, r, full, tile: p.barrier("b", 0),
    "arrivals of b must be from 1 to 1048575, not 1048576": lambda p, r, full, tile: p.barrier("b", 2**20),
    "slots must be a whole number, not 2.0": lambda p, r, full, tile: p.buffer("b", 2.0),
    "name 'full' is already": lambda p, r, full, tile: p.buffer("full"),
    "name 'A' is already": lambda p, r, full, tile: p.role("A"),
    "block must be from 0 to 1, not 2": lambda p, r, full, tile: r.arrive(full[0], block=2),
    "parity must be from 0 to 1, not 2": lambda p, r, full, tile: r.wait(full[0], 2),
    "nbytes must be from 0 to 1048575": lambda p, r, full, tile: r.expect(full[0], 2**20),
    "nbytes must be from 1 to": lambda p, r, full, tile: r.copy(tile[0], full[0], 0, step=0),
    "none twice": lambda p, r, full, tile: r.copy(tile[0], full[0], 16, step=0, blocks=[1, 1]),
    "blocks must list the receivers": lambda p, r, full, tile: r.copy(tile[0], full[0], 16, step=0, blocks=2),
    "barrier must be one slot": lambda p, r, full, tile: r.wait(full, 0),
    "full[0], not tile[0]": lambda p, r, full, tile: r.wait(tile[0], 0),
    "buffer must be one slot": lambda p, r, full, tile: r.read(full[0], step=0),
    "an index of tile must be from 0 to 0, not 1": lambda p, r, full, tile: tile[1],
    "step must be hashable": lambda p, r, full, tile: r.read(tile[0], step=[0]),
    "either step or steps": lambda p, r, full, tile: r.mma(tile[0]),
    "steps must have one entry for each": lambda p, r, full, tile: r.mma(tile[0], steps=(0, 1)),
    "b must be a whole buffer": lambda p, r, full, tile: p.overlap(tile, tile[0]),
    "protocol must be a Protocol": lambda p, r, full, tile: check(r),
    "limit must be a positive": lambda p, r, full, tile: check(p, limit=0),
    "has no roles": lambda p, r, full, tile: check(Protocol("p")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_by_name(message):
    p = Protocol("p", blocks=2)
    role = p.role("A")
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        REFUSALS[message](p, role, p.barrier("full"), p.buffer("tile"))
    assert not role.actions
