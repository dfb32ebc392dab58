"""Unrolls a plan into the protocol that its warps follow. It mirrors include/pipeline.cuh, and GPU traces hold the
two to each other."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from warploom.pipeline import protocol
from warploom.pipeline.dataflow import Ring, walk
from warploom.pipeline.declare import (
    GROUP_WARPS,
    KEEPS,
    LOADS,
    READS,
    SENDS,
    WRITES,
    Buffer,
    Loop,
    Peers,
    Role,
    Steps,
    Tiles,
    Use,
)
from warploom.pipeline.memory import EMPTY, FREE, FULL, TURN
from warploom.pipeline.protocol import Action, Protocol, Slot

if TYPE_CHECKING:
    from warploom.pipeline.api import Plan

Item = Use | Loop
Data = tuple[tuple[Slot, int], ...]  # buffer slots, each with its step


def warp_name(role: Role, warp: int) -> str:
    return role.name if role.warps == 1 else f"{role.name} warp {warp}"


class _Cluster:
    """The barriers and buffers. Ranks count through the first set of peers fastest."""

    def __init__(self, plan: "Plan", steps: tuple[int, ...], sizes: dict[str, int]) -> None:
        self.flow, self.memory, self.steps, self.sizes = plan._flow, plan._memory, steps, sizes
        shape = "".join(f", {name} {size}" for name, size in sizes.items())
        self.protocol = Protocol(plan.pipeline.name, prod(sizes.values()), f"tiles of {list(steps)} steps{shape}")
        self.barriers = {
            key: self.protocol.barrier(made.name, made.arrivals * self.count(made.peers), made.slots)
            for key, made in self.memory.barriers.items()
        }
        # Each warp or peer that fills some of a buffer has a part of its own.
        self.parts: dict[Buffer, dict[tuple[Role, int], protocol.Buffer]] = {}
        for buffer, ring in self.flow.ring_of.items():
            uses = [placed.use for placed in ring.writers if buffer in placed.use.buffers]
            keys = dict.fromkeys((use.role, part) for use in uses for part in range(self.part_count(use)))
            names = [buffer.name] if len(keys) == 1 else [f"{buffer.name} part {part}" for part in range(len(keys))]
            made = [self.protocol.buffer(name, self.memory.stages[ring]) for name in names]
            self.parts[buffer] = dict(zip(keys, made, strict=True))
        for ring, earlier in self.memory.follows.items():
            for new in self.parts_of(ring.buffers):
                for old in self.parts_of([buffer for other in earlier for buffer in other.buffers]):
                    self.protocol.overlap(new, old)
        # Warps mostly do the same as others, and a copy for each would take much of `warploom verify`'s time.
        self.known_data: dict[tuple[Use, tuple[int, ...]], Data] = {}
        self.known_actions: dict[tuple[object, ...], list[Action]] = {}

    def count(self, peers: Peers | None) -> int:
        return self.sizes[peers.name] if peers else 1

    def part_count(self, use: Use) -> int:
        return self.count(use.peers) * {LOADS: 1, KEEPS: use.role.warps}.get(use.kind, use.role._team_warps)

    def parts_of(self, buffers: Sequence[Buffer]) -> list[protocol.Buffer]:
        return [part for buffer in buffers for part in self.parts[buffer].values()]

    def data(self, use: Use, steps: tuple[int, ...]) -> Data:
        """What a read finds, given the step of each of its buffers."""
        if (use, steps) not in self.known_data:
            self.known_data[use, steps] = tuple(
                (part[step % len(part)], step)
                for buffer, step in zip(use.buffers, steps, strict=True)
                if not self.unused(self.flow.ring_of[buffer])
                for part in self.parts[buffer].values()
            )
        return self.known_data[use, steps]

    def ranks(self, peers: Peers | None, block: int) -> list[int]:
        if not peers:
            return [block]
        stride = prod(self.count(other) for other in self.flow.peers[: self.flow.peers.index(peers)])
        first = block - block // stride % self.count(peers) * stride
        return [first + index * stride for index in range(self.count(peers))]

    def unused(self, ring: Ring) -> bool:
        """A block with no peers has nothing to send."""
        return ring.sent and self.count(ring.peers) == 1


class _Line(NamedTuple):
    item: Item
    before: list[Callable[[], None]]
    after: list[Callable[[], None]]


class _Late(NamedTuple):
    data: Data
    by_mma: bool
    releases: list[Callable[[], None]]


class _Warp:
    """Appends one warp's actions, as the generated types would perform them."""

    def __init__(self, cluster: _Cluster, block: int, role: Role, index: int) -> None:
        self.cluster, self.block, self.role, self.index = cluster, block, role, index
        self.team, self.in_team = divmod(index, role._team_warps)
        self.actor = cluster.protocol.role(warp_name(role, index), block, group=role.name)
        rings = cluster.flow.rings
        fillers = (WRITES, SENDS, KEEPS) if self.in_team else (WRITES, SENDS, KEEPS, LOADS)
        # How many slots of each ring have gone by, for this warp as its writer and as its reader.
        self.filled = {ring: 0 for ring in rings if role in ring.roles(*fillers) and not cluster.unused(ring)}
        self.taken = {ring: 0 for ring in rings if role in ring.roles(READS)}
        self.read_in_flight = {r for r in self.taken for p in r.readers if p.use.in_flight and p.use.role == role}
        self.groups: deque[list[Callable[[], None]]] = deque()  # unfinished, each with the releases that await it
        self.loose_ends: list[Callable[[], None]] | None = None  # once a loop with groups has ended
        self.overlaps = any(placed.use.late for placed in cluster.flow.uses if placed.use.role == role)
        self.late: list[_Late] = []  # the step's read that has been put off, and then any from outside the step
        self.relays = 0
        self.scripts: dict[tuple[Loop, ...], list[_Line]] = {}

    def share(self, act: Callable[..., None], *arguments: object) -> None:
        """`act(self, *arguments)`, which must only add actions, and the same ones for any warp of a block."""
        key, actions = (act, self.block, arguments), self.actor.actions
        if (known := self.cluster.known_actions.get(key)) is None:
            start = len(actions)
            act(self, *arguments)
            self.cluster.known_actions[key] = actions[start:]
        else:
            actions += known

    def slot(self, ring: Ring, kind: str, step: int) -> tuple[Slot, int]:
        lap, slot = divmod(step, self.cluster.memory.stages[ring])
        return self.cluster.barriers[ring, kind][slot], lap % 2

    def script(self, body: Sequence[Item], loops: tuple[Loop, ...]) -> list[_Line]:
        """The body's items that concern this role. A ring turns once with the body in which it is filled."""
        uses = [{placed.use for placed in walk(item) if placed.use.role == self.role} for item in body]
        lines = [_Line(item, [], []) for item in body]
        for reading, rings in (False, self.filled), (True, self.taken):
            for ring in rings:
                own = {placed.use for placed in (ring.readers if reading else ring.writers)}
                users = [line for line, inside in zip(lines, uses, strict=True) if inside & own]
                if users and not loops and not reading:
                    users[0].before.insert(0, partial(self.take_over, ring))
                if users and ring.loops == loops and ring.readers and not self.cluster.unused(ring):
                    users[0].before.append(partial(self.wait if reading else self.acquire, ring))
                    late = isinstance(users[-1].item, Use) and users[-1].item.late
                    users[-1].after.append(
                        partial(self.release, ring, late) if reading else partial(self.publish, ring)
                    )
                if users and not loops:
                    users[-1].after.append(partial(self.hand_over if reading or not ring.readers else self.drain, ring))
        if self.role.teams > 1 and len(loops) == 1:  # what a team does last in its own buffers is outside its turn
            last = max(index for index, inside in enumerate(uses) if any(use.kind != KEEPS for use in inside))
            lines[last].after.append(self.pass_turn)
        return [line for line, inside in zip(lines, uses, strict=True) if inside]

    def run(self, body: Sequence[Item], loops: tuple[Loop, ...], steps: int) -> None:
        if loops not in self.scripts:
            self.scripts[loops] = self.script(body, loops)
        for item, before, after in self.scripts[loops]:
            self.tie_up()
            for action in before:
                action()
            if isinstance(item, Use):
                self.perform(item, stepping=bool(loops) and isinstance(loops[-1], Steps))
            else:
                self.repeat(item, (*loops, item), steps)
            for action in after:
                action()

    def repeat(self, loop: Loop, loops: tuple[Loop, ...], steps: int) -> None:
        if not isinstance(loop, Tiles):
            for _ in range(steps):
                self.run(loop._body, loops, steps)
        elif self.role.teams == 1:
            for count in self.cluster.steps:
                self.run(loop._body, loops, count)
        else:
            self.take_turns(loop)
        if len(loops) == 1 or not steps:
            self.issue_late()
            self.finish_late()
        if any(placed.use.in_flight for placed in walk(loop) if placed.use.role == self.role):
            self.loose_ends = self.loose_ends or []

    def take_turns(self, loop: Tiles) -> None:
        turns, teams = self.cluster.barriers[self.role, TURN], self.role.teams
        for tile, count in enumerate(self.cluster.steps):
            if tile % teams == self.team:
                self.actor.wait(turns[self.team], (tile // teams + (self.team == 0)) % 2)
                self.run(loop._body, (loop,), count)
                self.tie_up(always=True)
                continue
            for cursors in self.filled, self.taken:
                for ring in cursors:
                    cursors[ring] += count if ring.every_step else bool(ring.loops)

    def pass_turn(self) -> None:
        self.actor.arrive(self.cluster.barriers[self.role, TURN][(self.team + 1) % self.role.teams])

    def tie_up(self, always: bool = False) -> None:
        """After a loop, its last groups finish before the role does anything else but pass its turn."""
        if always or self.loose_ends is not None:
            if self.groups:
                self.retire(0, site="end")
            for release in self.loose_ends or ():
                release()
            self.loose_ends = None

    def retire(self, pending: int, site: str = "") -> None:
        self.actor.mma_wait(pending, site=site)
        while len(self.groups) > pending:
            for release in self.groups.popleft():
                release()

    def perform(self, use: Use, stepping: bool) -> None:
        rings = [self.cluster.flow.ring_of[buffer] for buffer in use.buffers]
        if use.kind != READS:
            for buffer, ring in zip(use.buffers, rings, strict=True):
                if ring in self.filled and (use.kind != LOADS or not self.in_team):
                    self.fill(use, buffer, ring)
            return
        data = self.cluster.data(use, tuple(self.taken[ring] for ring in rings))
        if use.late:
            if stepping:
                self.finish_late()
            self.late.append(_Late(data, stepping, []))
        else:
            self.read(use, data, stepping)

    def read(self, use: Use, data: Data, stepping: bool) -> None:
        relay = self.cluster.barriers[self.role, TURN] if stepping and self.role.relay else None
        group, overlaps = self.index // GROUP_WARPS, stepping and self.overlaps
        if relay:
            self.actor.wait(relay[group], (self.relays + (group == 0)) % 2)
        if use.in_flight or overlaps:
            self.multiply(data)
        else:
            self.share(_Warp.load, data)
        pending = self.issue_late() if overlaps else use.in_flight
        if relay:
            self.actor.arrive(relay[(group + 1) % len(relay)])
            self.relays += 1
        if use.in_flight or overlaps:
            self.retire(pending)

    def load(self, data: Data) -> None:
        for slot, step in data:
            self.actor.read(slot, step=step)

    def commit(self, data: Data) -> None:
        self.actor.mma(*(slot for slot, _ in data), steps=[step for _, step in data])

    def multiply(self, data: Data) -> None:
        self.share(_Warp.commit, data)
        self.groups.append([])

    def issue_late(self) -> int:
        products = [late.data for late in self.late if late.by_mma]
        for data in products:
            self.multiply(data)
        return len(products)

    def finish_late(self) -> None:
        for data, by_mma, releases in self.late:
            if by_mma:
                self.retire(0, site="late")
            else:
                self.share(_Warp.load, data)
            for release in releases:
                release()
        self.late = []

    def fill(self, use: Use, buffer: Buffer, ring: Ring) -> None:
        ranks, step = self.cluster.ranks(use.peers, self.block), self.filled[ring]
        place = ranks.index(self.block)
        index = {LOADS: place, KEEPS: self.index}.get(use.kind, place * self.role._team_warps + self.in_team)
        part, parts = self.cluster.parts[buffer][self.role, index], self.cluster.part_count(use)
        if use.kind in (WRITES, KEEPS):
            self.actor.write(part[step % len(part)], step=step)
            return
        nbytes = self.sent_bytes(buffer, parts) if ring.sent else len(range(index, buffer.nbytes, parts))
        self.actor.copy(part[step % len(part)], self.slot(ring, FULL, step)[0], nbytes, step=step, blocks=ranks)

    @staticmethod
    def sent_bytes(buffer: Buffer, parts: int) -> int:
        """The kernel decides how much each warp sends to each peer. Equal parts stand for that."""
        return max(1, buffer.nbytes // parts)

    def acquire(self, ring: Ring) -> None:
        step = self.filled[ring]
        if ring.loops:
            empty, lap = self.slot(ring, EMPTY, step)
            self.actor.wait(empty, lap ^ 1)
        if ring.sent:
            each = self.sent_bytes(ring.buffers[0], self.cluster.part_count(ring.writers[0].use))
            self.actor.expect(self.slot(ring, FULL, step)[0], each * self.cluster.count(ring.peers))
        elif not self.in_team and (nbytes := ring.loaded_bytes(self.role)):
            self.actor.expect(self.slot(ring, FULL, step)[0], nbytes)

    def publish(self, ring: Ring) -> None:
        if self.role in ring.roles(WRITES):
            self.actor.arrive(self.slot(ring, FULL, self.filled[ring])[0])
        self.filled[ring] += 1

    def wait(self, ring: Ring) -> None:
        self.share(_Warp.await_full, ring, self.taken[ring])

    def await_full(self, ring: Ring, step: int) -> None:
        self.actor.wait(*self.slot(ring, FULL, step))

    def release(self, ring: Ring, late: bool) -> None:
        step = self.taken[ring]
        self.taken[ring] += 1
        if not ring.loops:
            return
        signal = partial(self.share, _Warp.signal_empty, ring, step)
        if late:
            self.late[-1].releases.append(signal)
        elif ring not in self.read_in_flight:
            signal()
        elif self.loose_ends is not None:
            self.loose_ends.append(signal)
        elif self.groups:
            self.groups[-1].append(signal)
        else:
            signal()

    def signal_empty(self, ring: Ring, step: int) -> None:
        self.signal(self.slot(ring, EMPTY, step)[0], ring.peers)

    def signal(self, barrier: Slot, peers: Peers | None) -> None:
        for rank in self.cluster.ranks(peers, self.block):
            self.actor.arrive(barrier, block=rank)

    def take_over(self, ring: Ring) -> None:
        if self.cluster.memory.follows[ring]:
            self.actor.wait(self.cluster.barriers[ring, FREE][0], 0)

    def hand_over(self, ring: Ring) -> None:
        self.tie_up(always=True)
        for heir, earlier in self.cluster.memory.follows.items():
            if ring in earlier and not self.cluster.unused(heir):
                self.signal(self.cluster.barriers[heir, FREE][0], heir.peers)

    def drain(self, ring: Ring) -> None:
        self.tie_up(always=True)
        if ring.loops and self.cluster.count(ring.peers) > 1:
            for step in range(self.filled[ring], self.filled[ring] + self.cluster.memory.stages[ring]):
                empty, lap = self.slot(ring, EMPTY, step)
                self.actor.wait(empty, lap ^ 1, site="drain")


def lower(plan: "Plan", steps: tuple[int, ...], sizes: dict[str, int]) -> Protocol:
    cluster = _Cluster(plan, steps, sizes)
    for block in range(cluster.protocol.blocks):
        for role in plan._seats:
            for index in range(role.warps):
                warp = _Warp(cluster, block, role, index)
                warp.run(plan.pipeline._phases, (), sum(steps))
                warp.tie_up(always=True)
    return cluster.protocol
