"""Unrolls a plan into the protocol that its warps follow, as a model of include/pipeline.cuh that GPU traces test."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from warploom.pipeline import protocol
from warploom.pipeline.dataflow import Channel, Dataflow, unique, walk
from warploom.pipeline.declare import KEEPS, LOADS, READS, SENDS, WRITES, Buffer, Loop, Peers, Role, Steps, Tiles, Use
from warploom.pipeline.memory import EMPTY, FREE, FULL, TURN, Memory
from warploom.pipeline.protocol import Action, Protocol, Slot
from warploom.pipeline.registers import GROUP_WARPS, Warps

Item = Use | Loop
Data = tuple[tuple[Slot, int], ...]  # buffers' stages, each with its step


def warp_name(role: Role, warp: int) -> str:
    return role.name if role.warps == 1 else f"{role.name} warp {warp}"


class _Cluster:
    """The barriers and buffers. Ranks count through the first set of peers fastest."""

    def __init__(self, flow: Dataflow, memory: Memory, steps: tuple[int, ...], sizes: dict[str, int]) -> None:
        self.flow, self.memory, self.steps, self.sizes = flow, memory, steps, sizes
        shape = "".join(f", {peers} {size}" for peers, size in sizes.items())
        self.protocol = Protocol(flow.name, prod(sizes.values()), f"tiles of {list(steps)} steps{shape}")
        self.barriers = {
            key: self.protocol.barrier(made.name, made.arrivals * self.count(made.peers), made.slots)
            for key, made in self.memory.barriers.items()
        }
        # Each warp or peer that fills some of a buffer has a part of its own.
        self.parts: dict[Buffer, dict[tuple[Role, int], protocol.Buffer]] = {}
        for buffer, channel in self.flow.channel_of.items():
            keys = unique((use.role, part) for use in channel.fills(buffer) for part in range(self.part_count(use)))
            names = [buffer.name] if len(keys) == 1 else [f"{buffer.name} part {part}" for part in range(len(keys))]
            made = [self.protocol.buffer(name, self.memory.stages[channel]) for name in names]
            self.parts[buffer] = dict(zip(keys, made, strict=True))
        for channel, earlier in self.memory.reuses.items():
            for new, old in product(self.parts_of(channel), self.parts_of(*earlier)):
                self.protocol.overlap(new, old)
        # Warps mostly do the same as others, and a copy for each would take much of `warploom verify`'s time.
        self.known_data: dict[tuple[Use, tuple[int, ...]], Data] = {}
        self.known_actions: dict[tuple[object, ...], list[Action]] = {}

    def count(self, peers: Peers | None) -> int:
        return self.sizes[peers.name] if peers else 1

    def part_count(self, use: Use) -> int:
        return self.count(use.peers) * {LOADS: 1, KEEPS: use.role.warps}.get(use.kind, use.role._team_warps)

    def sent_bytes(self, channel: Channel) -> int:
        """The kernel decides how much each warp sends to each peer. Equal parts stand for that."""
        return max(1, channel.buffers[0].nbytes // self.part_count(channel.producers[0].use))

    def parts_of(self, *channels: Channel) -> list[protocol.Buffer]:
        return [part for channel in channels for buffer in channel.buffers for part in self.parts[buffer].values()]

    def data(self, use: Use, steps: tuple[int, ...]) -> Data:
        """What a read finds, given the step of each of its buffers."""
        if (use, steps) not in self.known_data:
            self.known_data[use, steps] = tuple(
                (part[step % len(part)], step)
                for buffer, step in zip(use.buffers, steps, strict=True)
                if not self.unused(self.flow.channel_of[buffer])
                for part in self.parts[buffer].values()
            )
        return self.known_data[use, steps]

    def ranks(self, peers: Peers | None, block: int) -> list[int]:
        if not peers:
            return [block]
        stride = prod(self.count(other) for other in self.flow.peers[: self.flow.peers.index(peers)])
        first = block - block // stride % self.count(peers) * stride
        return [first + index * stride for index in range(self.count(peers))]

    def unused(self, channel: Channel) -> bool:
        """A block with no peers has nothing to send."""
        return channel.sent and self.count(channel.peers) == 1


class _Statement(NamedTuple):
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
        channels = cluster.flow.channels
        producing = (WRITES, SENDS, KEEPS) if self.in_team else (WRITES, SENDS, KEEPS, LOADS)
        # How many stages of each channel have gone by, for this warp as its producer and as its consumer.
        self.produced = {c: 0 for c in channels if role in c.roles(*producing) and not cluster.unused(c)}
        self.consumed = {c: 0 for c in channels if role in c.roles(READS)}
        self.read_in_flight = {c for c in self.consumed for p in c.consumers if p.use.in_flight and p.use.role == role}
        self.groups: deque[list[Callable[[], None]]] = deque()  # unfinished, each with the releases that await it
        self.after_loop: list[Callable[[], None]] | None = None  # releases, once a loop with groups has ended
        self.overlaps = any(placed.use.late for placed in cluster.flow.uses if placed.use.role == role)
        self.late: list[_Late] = []  # the step's deferred read, and then any from outside the step
        self.ordered_steps = 0
        self.scripts: dict[tuple[Loop, ...], list[_Statement]] = {}

    def memoised(self, act: Callable[..., None], *arguments: object) -> None:
        """`act(self, *arguments)`, which must only add actions, and the same ones for any warp of a block."""
        key, actions = (act, self.block, arguments), self.actor.actions
        if (known := self.cluster.known_actions.get(key)) is None:
            start = len(actions)
            act(self, *arguments)
            self.cluster.known_actions[key] = actions[start:]
        else:
            actions += known

    def barrier(self, channel: Channel, kind: str, step: int) -> tuple[Slot, int]:
        """That of the step's stage, and its parity."""
        phase, stage = divmod(step, self.cluster.memory.stages[channel])
        return self.cluster.barriers[channel, kind][stage], phase % 2

    def script(self, body: Sequence[Item], loops: tuple[Loop, ...]) -> list[_Statement]:
        """The body's items that concern this role. A channel advances once with the body that fills it."""
        uses = [{placed.use for placed in walk(item) if placed.use.role == self.role} for item in body]
        statements = [_Statement(item, [], []) for item in body]
        for reading, channels in (False, self.produced), (True, self.consumed):
            for channel in channels:
                own = {placed.use for placed in (channel.consumers if reading else channel.producers)}
                users = [each for each, inside in zip(statements, uses, strict=True) if inside & own]
                if not users:
                    continue
                first, last = users[0], users[-1]
                if not loops and not reading:
                    first.before.insert(0, partial(self.acquire_memory, channel))
                if channel.loops == loops and channel.consumers and not self.cluster.unused(channel):
                    first.before.append(partial(self.wait if reading else self.acquire, channel))
                    late = isinstance(last.item, Use) and last.item.late
                    advance = partial(self.release, late=late) if reading else self.publish
                    last.after.append(partial(advance, channel))
                if not loops:
                    finish = self.release_memory if reading or not channel.consumers else self.drain
                    last.after.append(partial(finish, channel))
        if self.role.teams > 1 and len(loops) == 1:  # an epilogue in a team's own buffers is outside its turn
            end = max(index for index, inside in enumerate(uses) if any(use.kind != KEEPS for use in inside))
            statements[end].after.append(self.pass_turn)
        return [each for each, inside in zip(statements, uses, strict=True) if inside]

    def run(self, body: Sequence[Item], loops: tuple[Loop, ...], steps: int) -> None:
        if loops not in self.scripts:
            self.scripts[loops] = self.script(body, loops)
        for item, before, after in self.scripts[loops]:
            self.finish_groups()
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
            self.ping_pong(loop)
        if len(loops) == 1 or not steps:
            self.issue_late()
            self.finish_late()
        if any(placed.use.in_flight for placed in walk(loop) if placed.use.role == self.role):
            self.after_loop = self.after_loop or []

    def ping_pong(self, loop: Tiles) -> None:
        turns, teams = self.cluster.barriers[self.role, TURN], self.role.teams
        for tile, count in enumerate(self.cluster.steps):
            if tile % teams == self.team:
                self.actor.wait(turns[self.team], (tile // teams + (self.team == 0)) % 2)
                self.run(loop._body, (loop,), count)
                self.finish_groups(always=True)
                continue
            for cursors in self.produced, self.consumed:
                for channel in cursors:
                    cursors[channel] += count if channel.every_step else bool(channel.loops)

    def pass_turn(self) -> None:
        self.actor.arrive(self.cluster.barriers[self.role, TURN][(self.team + 1) % self.role.teams])

    def finish_groups(self, always: bool = False) -> None:
        """After a loop, its last groups finish before the role does anything else but pass its turn."""
        if always or self.after_loop is not None:
            if self.groups:
                self.retire(0, site="end")
            for release in self.after_loop or ():
                release()
            self.after_loop = None

    def retire(self, pending: int, site: str = "") -> None:
        self.actor.mma_wait(pending, site=site)
        while len(self.groups) > pending:
            for release in self.groups.popleft():
                release()

    def perform(self, use: Use, stepping: bool) -> None:
        channels = [self.cluster.flow.channel_of[buffer] for buffer in use.buffers]
        if use.kind != READS:
            for buffer, channel in zip(use.buffers, channels, strict=True):
                if channel in self.produced and (use.kind != LOADS or not self.in_team):
                    self.fill(use, buffer, channel)
            return
        data = self.cluster.data(use, tuple(self.consumed[channel] for channel in channels))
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
            self.actor.wait(relay[group], (self.ordered_steps + (group == 0)) % 2)
        if use.in_flight or overlaps:
            self.issue_mma(data)
        else:
            self.memoised(_Warp.load, data)
        pending = self.issue_late() if overlaps else use.in_flight
        if relay:
            self.actor.arrive(relay[(group + 1) % len(relay)])
            self.ordered_steps += 1
        if use.in_flight or overlaps:
            self.retire(pending)

    def load(self, data: Data) -> None:
        for slot, step in data:
            self.actor.read(slot, step=step)

    def commit(self, data: Data) -> None:
        self.actor.mma(*(slot for slot, _ in data), steps=[step for _, step in data])

    def issue_mma(self, data: Data) -> None:
        self.memoised(_Warp.commit, data)
        self.groups.append([])

    def issue_late(self) -> int:
        mmas = [late.data for late in self.late if late.by_mma]
        for data in mmas:
            self.issue_mma(data)
        return len(mmas)

    def finish_late(self) -> None:
        for data, by_mma, releases in self.late:
            if by_mma:
                self.retire(0, site="late")
            else:
                self.memoised(_Warp.load, data)
            for release in releases:
                release()
        self.late = []

    def fill(self, use: Use, buffer: Buffer, channel: Channel) -> None:
        ranks, step = self.cluster.ranks(use.peers, self.block), self.produced[channel]
        place = ranks.index(self.block)
        index = {LOADS: place, KEEPS: self.index}.get(use.kind, place * self.role._team_warps + self.in_team)
        part, parts = self.cluster.parts[buffer][self.role, index], self.cluster.part_count(use)
        if use.kind in (WRITES, KEEPS):
            self.actor.write(part[step % len(part)], step=step)
            return
        nbytes = self.cluster.sent_bytes(channel) if channel.sent else len(range(index, buffer.nbytes, parts))
        self.actor.copy(part[step % len(part)], self.barrier(channel, FULL, step)[0], nbytes, step=step, blocks=ranks)

    def await_empty(self, channel: Channel, step: int, site: str = "") -> None:
        empty, phase = self.barrier(channel, EMPTY, step)
        self.actor.wait(empty, phase ^ 1, site=site)

    def acquire(self, channel: Channel) -> None:
        step = self.produced[channel]
        if channel.loops:
            self.await_empty(channel, step)
        if channel.sent:
            nbytes = self.cluster.sent_bytes(channel) * self.cluster.count(channel.peers)
        else:
            nbytes = 0 if self.in_team else channel.loaded_bytes(self.role)
        if nbytes:
            self.actor.expect(self.barrier(channel, FULL, step)[0], nbytes)

    def publish(self, channel: Channel) -> None:
        if self.role in channel.roles(WRITES):
            self.actor.arrive(self.barrier(channel, FULL, self.produced[channel])[0])
        self.produced[channel] += 1

    def wait(self, channel: Channel) -> None:
        self.memoised(_Warp.await_full, channel, self.consumed[channel])

    def await_full(self, channel: Channel, step: int) -> None:
        self.actor.wait(*self.barrier(channel, FULL, step))

    def release(self, channel: Channel, late: bool) -> None:
        step = self.consumed[channel]
        self.consumed[channel] += 1
        if not channel.loops:
            return
        signal = partial(self.memoised, _Warp.signal_empty, channel, step)
        if late:
            self.late[-1].releases.append(signal)
        elif channel in self.read_in_flight and self.after_loop is not None:
            self.after_loop.append(signal)
        elif channel in self.read_in_flight and self.groups:
            self.groups[-1].append(signal)
        else:
            signal()

    def signal_empty(self, channel: Channel, step: int) -> None:
        self.signal(self.barrier(channel, EMPTY, step)[0], channel.peers)

    def signal(self, barrier: Slot, peers: Peers | None) -> None:
        for rank in self.cluster.ranks(peers, self.block):
            self.actor.arrive(barrier, block=rank)

    def acquire_memory(self, channel: Channel) -> None:
        if self.cluster.memory.reuses[channel]:
            self.actor.wait(self.cluster.barriers[channel, FREE][0], 0)

    def release_memory(self, channel: Channel) -> None:
        self.finish_groups(always=True)
        for successor, earlier in self.cluster.memory.reuses.items():
            if channel in earlier and not self.cluster.unused(successor):
                self.signal(self.cluster.barriers[successor, FREE][0], successor.peers)

    def drain(self, channel: Channel) -> None:
        self.finish_groups(always=True)
        if channel.loops and self.cluster.count(channel.peers) > 1:
            for step in range(self.produced[channel], self.produced[channel] + self.cluster.memory.stages[channel]):
                self.await_empty(channel, step, site="drain")


def lower(flow: Dataflow, warps: Warps, memory: Memory, steps: tuple[int, ...], sizes: dict[str, int]) -> Protocol:
    cluster = _Cluster(flow, memory, steps, sizes)
    for block, role in product(range(cluster.protocol.blocks), warps.of):
        for index in range(role.warps):
            warp = _Warp(cluster, block, role, index)
            warp.run(flow.phases, (), sum(steps))
            warp.finish_groups(always=True)
    return cluster.protocol
