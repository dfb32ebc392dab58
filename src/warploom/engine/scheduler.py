"""Which tokens each step computes: continuous batching, with chunked prefill and preemption.

A step is planned while the one before still runs, so a sequence's newest token may be known only to the device.
"""

from collections import OrderedDict
from typing import NamedTuple

from warploom.engine.cache import KVCache
from warploom.engine.pool import Key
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
        self.running: list[Sequence] = []  # in order of arrival, as are those that wait
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence.running:
            sequence.running = False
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
        running, cache = self.running, self.cache
        chunks: list[Chunk] = []
        budget, preempted, unfinished, loading = self.max_step_tokens, 0, 0, False
        while len(chunks) < len(running) or (budget and not preempted and self._admit(chunks)):
            sequence = running[len(chunks)]
            start, end = sequence.computed, sequence.length
            if end - start > 1 or end > sequence.reserved:
                if sequence.load and not cache.pool.is_loaded(sequence.load, wait=not chunks):
                    loading = True  # the older ones do not wait for its pages, but it keeps its place and its room
                    chunks.append(Chunk(sequence, start, start, None))
                    continue
                sequence.load = 0
                later = len(running) - len(chunks) - 1
                end = cache.chunk_end(sequence, budget - later)  # which leaves a token for each
                if end > sequence.reserved and not cache.reserve(sequence, end, later):
                    preempted += 1
                    running[-1].preemptions += 1
                    self.requeue(running[-1])  # perhaps this very one
                    continue
                unfinished += end < sequence.length
            chunks.append(Chunk(sequence, start, end, sequence.row if end > len(sequence.tokens) else None))
            budget -= end - start
        cache.pool.precede_step()
        if loading:
            chunks = [chunk for chunk in chunks if chunk.start < chunk.end]
        if unfinished:
            chunks.sort(key=lambda chunk: chunk.end < chunk.sequence.length)
        return Step(chunks, self.max_step_tokens - budget, len(chunks) - unfinished, preempted)

    def _admit(self, chunks: list[Chunk]) -> bool:
        first = next(iter(self.waiting), None)
        if first is None or len(chunks) == self.max_batch or not self.cache.admit(first, chunks, self.max_step_tokens):
            return False
        del self.waiting[first]
        self.running.append(first)
        first.running = True
        return True

    def advance(self, step: Step) -> list[Key]:
        """Take the planned step as computed, as `KVCache.commit` does. Launch it first, so the device need not wait."""
        published = self.cache.commit(step.chunks)
        for row, chunk in enumerate(step.chunks[: step.sampled]):
            sequence = chunk.sequence
            sequence.length += 1
            sequence.row = row
            if sequence.length == sequence.final_length:
                self.remove(sequence)
        return published
