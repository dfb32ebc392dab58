"""Which tokens each step computes, and in which pages. Plain Python: no tensors, no threads and no clock.

A step is planned while the one before still runs, so a sequence's newest token may be known only to the device. Steps
run in order, so a page counts as written, or can go to a new owner, as soon as the step that uses it is launched.
"""

import hashlib
from array import array
from collections import deque
from typing import NamedTuple

from warploom.engine.pages import PAGE_TOKENS, PagePool, pages_for


class Sequence:
    def __init__(self, prompt: "array[int]", max_new_tokens: int, salt: bytes | None) -> None:
        """salt: only sequences with the same one share pages, and those with None share none."""
        self.tokens, self.salt = prompt, salt
        self.prompt_length = self.length = len(prompt)  # `length` also counts tokens that are still being sampled
        self.final_length = len(prompt) + max_new_tokens
        self.computed = 0  # tokens whose keys and values are in its pages
        self.pages = array("i")
        self.published = 0  # of its pages
        self.row = 0  # in the last step that sampled for it
        self.preemptions = self.reused_tokens = 0
        self._digests: list[bytes] = []

    def digest(self, index: int) -> bytes:
        """Stands for all the tokens up to the end of that page."""
        while (known := len(self._digests)) <= index:
            before = self._digests[-1] if known else self.salt or b""
            tokens = self.tokens[known * PAGE_TOKENS : (known + 1) * PAGE_TOKENS]
            self._digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return self._digests[index]


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    source: int | None  # the previous step's row that samples its one token, or None if the host has its tokens


class Step(NamedTuple):
    chunks: list[Chunk]
    tokens: int
    sampled: int  # so many of the first chunks reach their sequence's end, and give it a token
    preempted: int


class Scheduler:
    """First come, first served, and the newest gives way. The oldest can always run, so nothing starves."""

    def __init__(self, pages: int, max_batch: int, max_step_tokens: int) -> None:
        self.pool, self.max_batch, self.max_step_tokens = PagePool(pages), max_batch, max_step_tokens
        # Both in order of arrival. Only the last that is running can have more than one token left to compute.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence.length < sequence.final_length:  # or else it left with its last step
            self.waiting.remove(sequence)

    def clear(self) -> None:
        self.pool, self.running, self.waiting = PagePool(len(self.pool.holders)), [], deque()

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
        for sequence in self.running:  # which shrinks from its end
            if sequence.length > len(sequence.pages) * PAGE_TOKENS:
                while sequence.pages and not self.pool.free:
                    self._preempt_newest()
                if sequence.pages:
                    sequence.pages.append(self.pool.take())
        return before - len(self.running)

    def _preempt_newest(self) -> None:
        """It will find again the pages that nobody has taken meanwhile, and recompute the rest."""
        sequence = self.running.pop()
        self._release(sequence)
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.pages))  # a page is of no use without those before it
        del sequence.pages[:]

    def _admit(self, chunks: list[Chunk]) -> bool:
        if not self.waiting or len(self.running) == self.max_batch:
            return False
        sequence, pool = self.waiting[0], self.pool
        # A spare page for each that runs already, or the newcomer would soon be preempted.
        needed = pages_for(sequence.length) + len(self.running)
        found: list[int] = []
        # The last token is always computed, for its logits, and so never lies in a shared page.
        for index in range(0 if sequence.salt is None else (sequence.length - 1) // PAGE_TOKENS):
            if (page := pool.by_digest.get(digest := sequence.digest(index))) is None:
                if any(_completes(chunk, index, digest) for chunk in chunks):
                    return False  # it can share that page in the next step
                break
            found.append(page)
        if needed - sum(pool.holders[page] > 0 for page in found) > len(pool.free):
            return False
        sequence.pages.extend(map(pool.share, found))
        sequence.pages.extend(pool.take() for _ in range(len(found), pages_for(sequence.length)))
        sequence.published, sequence.computed = len(found), len(found) * PAGE_TOKENS
        sequence.reused_tokens += sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def advance(self, step: Step) -> None:
        """Take the planned step as computed. It is launched first, so that the device need not wait for this."""
        for row, chunk in enumerate(step.chunks):
            sequence, end = chunk.sequence, chunk.end
            sequence.computed = end
            if sequence.published < end // PAGE_TOKENS and sequence.salt is not None:
                for index in range(sequence.published, _known_pages(chunk)):
                    self.pool.publish(sequence.pages[index], sequence.digest(index))
                    sequence.published += 1
            if end == sequence.length:
                sequence.length, sequence.row = end + 1, row
                if sequence.length == sequence.final_length:
                    self.remove(sequence)


def _known_pages(chunk: Chunk) -> int:
    """How many pages are full after the chunk, of tokens that the host has."""
    return (chunk.end - (chunk.source is not None)) // PAGE_TOKENS


def _completes(chunk: Chunk, index: int, digest: bytes) -> bool:
    return chunk.sequence.published <= index < _known_pages(chunk) and chunk.sequence.digest(index) == digest
