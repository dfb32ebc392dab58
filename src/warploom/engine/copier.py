"""Copies of the cache's blocks to slots in host memory and back, beside the steps.

Stores and loads each have a queue, since PCIe carries both at once. Every block and slot remembers the last copy each
way that touched it, and whatever needs it next follows that copy's event. The host never waits.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warploom.engine.layout import Rows
from warploom.engine.queues import Queue

Moves = dict[int, int]  # each slot's block
_PIECE_BYTES = 32 << 20  # enough for PCIe's full rate, and little for anything to wait behind


def _runs(slots: list[int]) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive slots: its places in the list, and the slots."""
    for shift, run in groupby(range(len(slots)), lambda place: slots[place] - place):
        places = list(run)
        start, end = places[0], places[-1] + 1
        yield slice(start, end), slice(start + shift, end + shift)


class Lane:
    """The copies that go one way. They are numbered from 1, and end in order.

    A block is spread over the layers, in parts too small for PCIe, so it passes through a buffer in which it is whole.
    """

    def __init__(self, queue: Queue, rows: Rows, host: Tensor, *, stores: bool) -> None:
        self.queue, self.rows, self.host, self.stores = queue, rows, host, stores
        most = min(rows.blocks, len(host))
        self.ids = rows.memory.new_empty(most, dtype=torch.int32)
        self.buffer = rows.memory.new_empty(min(most, max(1, _PIECE_BYTES // host[0].nbytes)), *host.shape[1:])
        self.last_of_block, self.last_of_slot = np.zeros(rows.blocks, np.int64), np.zeros(len(host), np.int64)
        self.ended = 0  # as far as the host knows
        self.events: deque[Any] = deque()  # of the others

    def last(self, blocks: list[int], slots: Iterable[int] = ()) -> int:
        """The last copy that touched any of them, or 0."""
        return int(max(self.last_of_block[blocks].max(initial=0), self.last_of_slot[list(slots)].max(initial=0)))

    def has_ended(self, copy: int) -> bool:
        while self.events and self.queue.has_passed(self.events[0]):
            self.events.popleft()
            self.ended += 1
        return copy <= self.ended

    def precede(self, copy: int, queue: Queue) -> None:
        if not self.has_ended(copy):
            queue.follow(self.events[copy - self.ended - 1])

    def start(self, moves: Moves, steps: Queue, opposite: "Lane") -> None:
        """Behind every step launched so far, any of which may still be using the blocks."""
        queue, size, given = self.queue, len(self.buffer), list(moves)
        pieces = {at: sorted(given[at : at + size]) for at in range(0, len(given), size)}
        ids = queue.staging(len(self.ids))
        ids.numpy()[: len(moves)] = [moves[slot] for slots in pieces.values() for slot in slots]
        queue.run(partial(self.ids[: len(moves)].copy_, ids[: len(moves)], non_blocking=True))
        queue.follow(steps.record())
        for at, slots in pieces.items():
            blocks = [moves[slot] for slot in slots]
            opposite.precede(opposite.last(blocks, slots), queue)
            queue.run(partial(self._copy, self.ids[at : at + len(slots)], slots))
            self.events.append(queue.record())
            self.last_of_block[blocks] = self.last_of_slot[slots] = self.ended + len(self.events)

    def _copy(self, blocks: Tensor, slots: list[int]) -> None:
        memory, index, whole = self.rows.memory, self.rows.of(blocks), self.buffer[: len(slots)].flatten(0, 1)
        if self.stores:
            torch.index_select(memory, 0, index, out=whole)
            for places, run in _runs(slots):
                self.host[run].copy_(self.buffer[places], non_blocking=True)
        else:
            for places, run in _runs(slots):
                self.buffer[places].copy_(self.host[run], non_blocking=True)
            memory.index_copy_(0, index, whole)


def _drain(*lanes: Lane) -> None:
    for lane in lanes:
        with contextlib.suppress(RuntimeError):  # a device that has faulted raises again
            lane.queue.mark(0)
            lane.queue.wait(0)


class Copier:
    def __init__(self, steps: Queue, rows: Rows, slots: int) -> None:
        shape, dtype = (slots, len(rows.first), rows.memory.shape[1]), rows.memory.dtype
        host = steps.pinned(slots * rows.memory.nbytes // rows.blocks).view(dtype).view(shape)
        self.steps, self.slots = steps, slots
        self.stores, self.loads = (Lane(steps.beside(), rows, host, stores=stores) for stores in (True, False))
        weakref.finalize(self, _drain, self.stores, self.loads).atexit = False  # no memory is freed under a copy

    def warm_up(self) -> None:
        """PyTorch loads a kernel at its first use, and chooses one by size."""
        for count in (1, len(self.stores.buffer)):
            self.store(moves := {at: at for at in range(count)})
            self.load(moves)
        _drain(self.stores, self.loads)

    def store(self, moves: Moves) -> None:
        if moves:
            self.stores.start(moves, self.steps, self.loads)

    def load(self, moves: Moves) -> None:
        if moves:
            self.loads.start(moves, self.steps, self.stores)

    def precede_step(self, overwritten: list[int], load: int) -> None:
        """The next step follows that load, and every copy of the blocks that it will overwrite."""
        self.stores.precede(self.stores.last(overwritten), self.steps)
        self.loads.precede(max(load, self.loads.last(overwritten)), self.steps)
