"""How many stages each buffer gets, and the layout of buffers and barriers in shared memory."""

from typing import NamedTuple

from warploom.pipeline.dataflow import Channel, Dataflow
from warploom.pipeline.declare import GROUP_WARPS, LOADS, SENDS, WRITES, Buffer, Peers, Role
from warploom.pipeline.protocol import MAX_BYTES
from warploom.runtime.arch import SM90
from warploom.runtime.integers import round_up

BARRIER_BYTES = 8
TILE_ALIGNMENT = 1024  # the period of the widest swizzle
COPY_ALIGNMENT = 128  # what TMA asks of any buffer
FULL, EMPTY, FREE, TURN = "full", "empty", "free", "turn"


class Barriers(NamedTuple):
    """full: a stage's data has landed. empty: its consumers are done. free: the memory's earlier users are done.
    turn: an order barrier, for a ping-pong team to start its tile, or a warpgroup to issue its wgmmas."""

    name: str
    offset: int
    slots: int
    arrivals: int  # from each of the peers
    peers: Peers | None


def _alignment(nbytes: int) -> int:
    return TILE_ALIGNMENT if nbytes >= TILE_ALIGNMENT else COPY_ALIGNMENT


class Memory:
    def __init__(self, flow: Dataflow, stages: dict[Channel, int], reuse: bool) -> None:
        self.stages = stages
        self.offset_in_stage: dict[Buffer, int] = {}
        self.stage_bytes = {channel: self._pack(channel) for channel in flow.channels}
        self.spans: dict[Channel, range] = {}
        for channel in sorted(flow.channels, key=lambda channel: -stages[channel] * self.stage_bytes[channel]):
            self.spans[channel] = self._first_fit(channel, reuse)
        # For each channel, those whose memory it reuses.
        self.reuses = {new: [old for old in flow.channels if self._precedes(old, new)] for new in flow.channels}
        self.nbytes = max(span.stop for span in self.spans.values())
        self.barriers: dict[tuple[Channel | Role, str], Barriers] = {}
        for channel in flow.channels:
            self._add_barriers(channel)
        for role in flow.roles:
            if role.teams > 1:
                self._add(role, TURN, role.teams, role._team_warps)
            if role.relay:
                self._add(role, TURN, role.warps // GROUP_WARPS, GROUP_WARPS)

    def _pack(self, channel: Channel) -> int:
        end = 0
        for buffer in sorted(channel.buffers, key=lambda buffer: -buffer.nbytes):
            self.offset_in_stage[buffer] = round_up(end, _alignment(buffer.nbytes))
            end = self.offset_in_stage[buffer] + buffer.nbytes
        return round_up(end, _alignment(max(buffer.nbytes for buffer in channel.buffers)))

    def _first_fit(self, channel: Channel, reuse: bool) -> range:
        nbytes, alignment = self.stages[channel] * self.stage_bytes[channel], _alignment(self.stage_bytes[channel])
        taken = [span for other, span in self.spans.items() if not reuse or _overlap(other.lifetime, channel.lifetime)]
        starts = sorted(round_up(start, alignment) for start in (0, *(span.stop for span in taken)))
        spans = (range(start, start + nbytes) for start in starts)
        return next(span for span in spans if not any(_overlap(span, other) for other in taken))

    def _precedes(self, old: Channel, new: Channel) -> bool:
        return old.lifetime.stop <= new.lifetime.start and _overlap(self.spans[old], self.spans[new])

    def _add_barriers(self, channel: Channel) -> None:
        stages, peers = self.stages[channel], channel.peers
        if channel.consumers:
            arrivals = len(channel.roles(LOADS)) + sum(role._team_warps for role in channel.roles(WRITES, SENDS))
            self._add(channel, FULL, stages, arrivals)
        if channel.loops:
            self._add(channel, EMPTY, stages, sum(role._team_warps for role in channel.last_users), peers)
        if self.reuses[channel]:
            arrivals = sum(role.warps for old in self.reuses[channel] for role in old.last_users)
            self._add(channel, FREE, 1, arrivals, peers)

    def _add(self, owner: Channel | Role, kind: str, slots: int, arrivals: int, peers: Peers | None = None) -> None:
        self.barriers[owner, kind] = Barriers(f"{owner.name} {kind}", self.nbytes, slots, arrivals, peers)
        self.nbytes += slots * BARRIER_BYTES


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _stages(channel: Channel, depth: int) -> int:
    return channel.fixed_stages or max(depth if channel.every_step else 1, channel.min_stages if channel.loops else 1)


def fit_memory(flow: Dataflow, max_stages: int, blocks_per_sm: int, reserve: int) -> Memory:
    """The most stages that fit. Memory is reused only where that gains a stage, since it costs a barrier."""
    for channel in flow.channels:
        if (loaded := sum(map(channel.loaded_bytes, flow.roles))) > MAX_BYTES:
            raise ValueError(f"a step loads {loaded} bytes of {channel.name}, but a barrier counts at most {MAX_BYTES}")
        if channel.loops and (allowed := channel.fixed_stages or max_stages) < channel.min_stages:
            raise ValueError(
                f"{channel.name} may have {allowed} stages, but with {channel.min_stages - 1} groups in flight it "
                f"needs {channel.min_stages}"
            )
    budget = SM90.sm_shared_bytes // blocks_per_sm - SM90.reserved_shared_bytes - round_up(reserve, TILE_ALIGNMENT)
    min_depth = min(2, max_stages)
    for depth in range(max_stages, min_depth - 1, -1):
        stages = {channel: _stages(channel, depth) for channel in flow.channels}
        if depth > min_depth and any(stages[c] * sum(b.nbytes for b in c.buffers) > budget for c in stages):
            continue  # one channel alone is too large, which is quicker to see than to lay them all out
        for reuse in False, True:
            memory = Memory(flow, stages, reuse)
            if memory.nbytes <= budget:
                return memory
    needs = ", ".join(f"{channel.name} {count} x {memory.stage_bytes[channel]}" for channel, count in stages.items())
    raise ValueError(f"the buffers need {memory.nbytes} bytes of shared memory ({needs}), but a block has {budget}")
