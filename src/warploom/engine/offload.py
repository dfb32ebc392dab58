"""A pool whose evicted blocks move to slots in host memory, where they are still found. It has no tensor.

A block counts as stored or loaded once its copy is queued, as it counts as written once its step is launched.
"""

from collections import ChainMap
from collections.abc import Iterable
from itertools import chain, islice

from warploom.engine.copier import Copier, Moves
from warploom.engine.pool import BlockPool, Key


class OffloadingPool(BlockPool):
    def __init__(self, blocks: int, copier: Copier, ahead: int) -> None:
        """ahead: so many of the blocks that are next to be taken are stored early, so that no step waits for that."""
        super().__init__(blocks)
        self.copier, self.host = copier, BlockPool(copier.slots)
        self.known = ChainMap(self.by_key, self.host.by_key)
        self.ahead = min(ahead, copier.slots // 2)  # or they would only push one another out
        self.unqueued: Moves = {}  # stores
        self.taken: list[int] = []  # for the step that is being planned
        self.awaited = 0  # the last load that it reads

    def emptied(self) -> "OffloadingPool":
        return OffloadingPool(len(self.holders), self.copier, self.ahead)

    def take(self) -> int:
        self.taken.append(block := self._evict())
        return block

    def _evict(self) -> int:
        if not self.blank:
            self._store(next(iter(self.passed or self.kept)))
        return super().take()

    def _store(self, block: int) -> None:
        host, key = self.host, self.keys[block]
        if key in host.by_key:
            host.release([host.share(host.by_key[key])])  # which makes it the newest
        elif host.free:
            host.publish(slot := host.take(), key)
            host.release([slot])
            self.unqueued[slot] = block
            # The copy is as old as the block, whatever gaps there have been since that was written.
            if block not in self.fresh:
                host.fresh.discard(slot)
            if block in self.orphans:
                host.orphans.add(slot)

    def _queue_stores(self) -> None:
        self.copier.store(self.unqueued)
        self.unqueued = {}

    def borrow(self, keys: list[Key]) -> tuple[list[int], int]:
        host = self.host
        # Both kinds are held first, so that making room for the loads overwrites neither.
        slots = {key: host.share(host.by_key[key]) for key in keys if key not in self.by_key}
        super().borrow([key for key in keys if key not in slots])
        if slots:
            for key in slots:
                self.publish(self._evict(), key)
            self._queue_stores()
            self.copier.load({slot: self.by_key[key] for key, slot in slots.items()})
            host.release(reversed(slots.values()), passed=True)  # the device has them now, so they can go first
        blocks = [self.by_key[key] for key in keys]
        return blocks, self.copier.loads.last(blocks)

    def is_loaded(self, load: int, *, wait: bool) -> bool:
        if wait:
            self.awaited = max(self.awaited, load)
        return wait or self.copier.loads.has_ended(load)

    def precede_step(self) -> None:
        if self.taken or self.awaited:
            for block in islice(chain(self.passed, self.kept), max(0, self.ahead - len(self.blank))):
                if self.keys[block] not in self.host.by_key:
                    self._store(block)
            self._queue_stores()
            self.copier.precede_step(self.taken, self.awaited)
            self.taken, self.awaited = [], 0

    def withdraw(self, keys: Iterable[Key]) -> None:
        super().withdraw(keys := list(keys))
        self.host.withdraw(keys)

    def may_share(self, key: Key) -> bool:
        return super().may_share(key) if key in self.by_key else self.host.may_share(key)

    def note_gap(self) -> None:
        super().note_gap()
        self.host.note_gap()

    def note_check(self, *, same_weights: bool) -> None:
        super().note_check(same_weights=same_weights)
        self.host.note_check(same_weights=same_weights)
