"""A protocol as numbered events: each role's actions in order, and then one landing for each receiver of each copy."""

from collections.abc import Hashable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from warploom.pipeline.protocol import Action, Protocol, Slot

ACCESSES = frozenset({"read", "mma", "write", "copy", "land"})
WRITES = frozenset({"write", "copy", "land"})


class Event(NamedTuple):
    kind: str  # an action's, or "land"
    role: int
    block: int  # where it takes effect
    barrier: int
    value: int
    data: tuple[tuple[int, Hashable], ...]  # (cell, step)
    action: Action


class Program:
    """Barriers and cells (buffer slots) are numbered across all blocks. A region is one buffer in one block."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol, self.roles = protocol, protocol.roles
        blocks = range(protocol.blocks)
        self.barriers = [(slot, block) for made in protocol.barriers.values() for slot in made for block in blocks]
        self.cells = [(slot, block) for made in protocol.buffers.values() for slot in made for block in blocks]
        self.arrivals = [protocol.barriers[slot.name].arrivals for slot, _ in self.barriers]

        regions = {name: index * protocol.blocks for index, name in enumerate(protocol.buffers)}
        self.region = [regions[slot.name] + block for slot, block in self.cells]
        self.overlapping: list[set[int]] = [set() for _ in regions for _ in blocks]
        for a, b in protocol.overlaps:
            for block in blocks:
                self.overlapping[regions[a] + block].add(regions[b] + block)
                self.overlapping[regions[b] + block].add(regions[a] + block)

        self.ends = list(accumulate(len(role.actions) for role in self.roles))
        self.starts = [0, *self.ends][:-1]
        self.events: list[Event] = []
        self.landings: dict[int, range] = {}  # of each copy
        self.copy_of: dict[int, int] = {}  # each landing
        self._number_events()

    def _number_events(self) -> None:
        barriers: dict[Slot | None, int] = {slot: at for at, (slot, block) in enumerate(self.barriers) if not block}
        cells = {slot: at for at, (slot, block) in enumerate(self.cells) if not block}
        events = self.events
        for index, role in enumerate(self.roles):
            for action in role.actions:
                block = action.blocks[0] if action.blocks else role.block
                barrier = barriers[action.barrier] + block if action.barrier else -1
                data = tuple([(cells[slot] + each, step) for slot, step in action.data for each in action.blocks])
                events.append(Event(action.kind, index, block, barrier, action.value, data, action))
        for at, copy in [(at, event) for at, event in enumerate(events) if event.kind == "copy"]:
            self.landings[at] = range(len(events), len(events) + len(copy.data))
            for block, datum in zip(copy.action.blocks, copy.data, strict=True):
                self.copy_of[len(events)] = at
                barrier = barriers[copy.action.barrier] + block
                events.append(Event("land", copy.role, block, barrier, copy.value, (datum,), copy.action))

    def before(self, at: int) -> list[int]:
        """The event, if there is one, after which this one is next in line."""
        if at in self.copy_of:
            return [self.copy_of[at]]
        return [] if at == self.starts[self.events[at].role] else [at - 1]

    def share_bytes(self, a: int, b: int) -> bool:
        return a == b or self.region[b] in self.overlapping[self.region[a]]

    @cached_property
    def unfinished(self) -> list[tuple[int, ...]]:
        """After each action, its role's wgmma groups that may still be reading. To finish sooner changes nothing that
        any role can see, so the latest finish stands for every other."""
        after = []
        for start, end in zip(self.starts, self.ends, strict=True):
            groups: tuple[int, ...] = ()
            for at in range(start, end):
                event = self.events[at]
                if event.kind == "mma":
                    groups = (*groups, at)
                elif event.kind == "mma_wait":
                    groups = groups[max(len(groups) - event.value, 0) :]
                after.append(groups)
        return after
