"""Which tokens each step computes: continuous batching, with chunked prefill and preemption.

A step is planned while the one before still runs, so a sequence's newest token may be known only to the device.
"""

from collections import OrderedDict
from typing import NamedTuple

from warploom.engine.cache import KVCache
from warploom.engine.sequence import Chunk, Sequence


class Step(NamedTuple):
    chunks: list[Chunk]
    tokens: int
    sampled: int  # so many of the first chunks reach their sequence's end, and give it a token
    preempted: int

    @property
    def ends_prefill(self) -> bool:
        return self.sampled > 0 and self.chunks[self.sampled - 1].source is None  # the newest sequence is last


class Scheduler:
    """First come, first served, and the newest gives way. The oldest can always run, so nothing starves."""

    def __init__(self, cache: KVCache, max_batch: int, max_step_tokens: int) -> None:
        self.cache, self.max_batch, self.max_step_tokens = cache, max_batch, max_step_tokens
        # Both in order of arrival. Only the last that is running can have more than one token left to compute.
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence.reserved:
            self.running.remove(sequence)
            self.cache.release(sequence)
        self.waiting.pop(sequence, None)

    def clear(self) -> None:
        self.running, self.waiting = [], OrderedDict()
        self.cache.clear()

    def requeue(self, sequence: Sequence) -> None:
        """It keeps its tokens, will find again what nobody has taken of its cache, and will recompute the rest."""
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def reject(self, sequence: Sequence) -> bool:
        """Its logits were not finite. Returns whether it runs again, from the tokens that the host has."""
        if again := self.cache.reject(sequence):
            sequence.length = len(sequence.tokens)
            self.requeue(sequence)
        return again

    def plan(self) -> Step:
        """The tokens of every step but the last one launched must have been appended to their sequences."""
        preempted = self._grow()
        chunks: list[Chunk] = []
        budget = self.max_step_tokens
        while budget and (len(chunks) < len(self.running) or (not preempted and self._admit(chunks))):
            sequence = self.running[len(chunks)]
            start, end = sequence.computed, sequence.length
            if end - start > budget:
                end = start + budget
            source = sequence.row if end > len(sequence.tokens) else None
            chunks.append(Chunk(sequence, start, end, source))
            budget -= end - start
        sampled = len(chunks) - any(last.end < last.sequence.length for last in chunks[-1:])
        return Step(chunks, self.max_step_tokens - budget, sampled, preempted)

    def _grow(self) -> int:
        """Give each running sequence room for its next token. Returns how many had to be preempted."""
        before = len(self.running)
        for sequence in self.running:  # which shrinks from its end, perhaps by this very one
            while 0 < sequence.reserved < sequence.length and not self.cache.reserve(sequence):
                self.running[-1].preemptions += 1
                self.requeue(self.running[-1])
        return before - len(self.running)

    def _admit(self, chunks: list[Chunk]) -> bool:
        if self.waiting and len(chunks) < self.max_batch and self.cache.admit(next(iter(self.waiting)), chunks):
            self.running.append(self.waiting.popitem(last=False)[0])
            return True
        return False

    def advance(self, step: Step) -> list[bytes]:
        """Take the planned step as computed, as `KVCache.commit` does. Launch it first, so the device need not wait."""
        published = self.cache.commit(step.chunks)
        for row, chunk in enumerate(step.chunks[: step.sampled]):
            sequence = chunk.sequence
            sequence.length += 1
            sequence.row = row
            if sequence.length == sequence.final_length:
                self.remove(sequence)
        return published
