"""Shared memory and the barriers in it, for given numbers of stages."""

from typing import NamedTuple

from warploom.pipeline.dataflow import Flow, Ring
from warploom.pipeline.declare import GROUP_WARPS, LOADS, SENDS, WRITES, Buffer, Peers, Role
from warploom.runtime.integers import round_up

BARRIER_BYTES = 8
TILE_ALIGNMENT = 1024  # the period of the widest swizzle
COPY_ALIGNMENT = 128  # what TMA asks of any buffer
FULL, EMPTY, FREE, TURN = "full", "empty", "free", "turn"


class Barriers(NamedTuple):
    """full: a slot's data has landed. empty: its readers are done. free: the memory's earlier users are done.
    turn: a team may start its tile, or a warpgroup of a relay its products."""

    name: str
    offset: int
    slots: int
    arrivals: int  # from each of the peers
    peers: Peers | None


def _alignment(nbytes: int) -> int:
    return TILE_ALIGNMENT if nbytes >= TILE_ALIGNMENT else COPY_ALIGNMENT


class Memory:
    def __init__(self, flow: Flow, stages: dict[Ring, int], reuse: bool) -> None:
        self.stages = stages
        self.in_slot: dict[Buffer, int] = {}
        self.slot_bytes = {ring: self._pack(ring) for ring in flow.rings}
        self.spans: dict[Ring, range] = {}
        for ring in sorted(flow.rings, key=lambda ring: -stages[ring] * self.slot_bytes[ring]):
            self.spans[ring] = self._first_fit(ring, reuse)
        # For each ring, those whose memory it takes over.
        self.follows = {
            ring: [
                old
                for old in flow.rings
                if old.life.stop <= ring.life.start and _meet(self.spans[old], self.spans[ring])
            ]
            for ring in flow.rings
        }
        self.nbytes = max(span.stop for span in self.spans.values())
        self.barriers: dict[tuple[Ring | Role, str], Barriers] = {}
        for ring in flow.rings:
            self._ring_barriers(ring)
        for role in flow.roles:
            if role.teams > 1:
                self._add(role, TURN, role.teams, role._team_warps)
            if role.relay:
                self._add(role, TURN, role.warps // GROUP_WARPS, GROUP_WARPS)

    def _pack(self, ring: Ring) -> int:
        end = 0
        for buffer in sorted(ring.buffers, key=lambda buffer: -buffer.nbytes):
            self.in_slot[buffer] = round_up(end, _alignment(buffer.nbytes))
            end = self.in_slot[buffer] + buffer.nbytes
        return round_up(end, _alignment(max(buffer.nbytes for buffer in ring.buffers)))

    def _first_fit(self, ring: Ring, reuse: bool) -> range:
        nbytes, alignment = self.stages[ring] * self.slot_bytes[ring], _alignment(self.slot_bytes[ring])
        taken = [span for other, span in self.spans.items() if not reuse or _meet(other.life, ring.life)]
        starts = sorted(round_up(start, alignment) for start in (0, *(span.stop for span in taken)))
        spans = (range(start, start + nbytes) for start in starts)
        return next(span for span in spans if not any(_meet(span, other) for other in taken))

    def _ring_barriers(self, ring: Ring) -> None:
        if ring.readers:
            arrivals = len(ring.roles(LOADS)) + sum(role._team_warps for role in ring.roles(WRITES, SENDS))
            self._add(ring, FULL, self.stages[ring], arrivals)
        if ring.loops:
            self._add(ring, EMPTY, self.stages[ring], sum(role._team_warps for role in ring.last_users), ring.peers)
        if self.follows[ring]:
            self._add(
                ring, FREE, 1, sum(role.warps for old in self.follows[ring] for role in old.last_users), ring.peers
            )

    def _add(self, owner: Ring | Role, kind: str, slots: int, arrivals: int, peers: Peers | None = None) -> None:
        self.barriers[owner, kind] = Barriers(f"{owner.name} {kind}", self.nbytes, slots, arrivals, peers)
        self.nbytes += slots * BARRIER_BYTES


def _meet(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
