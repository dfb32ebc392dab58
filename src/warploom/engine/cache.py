"""Which sequence holds which blocks of the cache, and the prefixes that can be found again. It has no tensor.

Steps run in order, so a block counts as written, or can go to a new owner, once the step that uses it is launched.

A prefix ends with a page, and needs of each group of layers what its next token would read: all pages, those of the
window, or a snapshot, which is the recurrent state at that point. A sequence lets go of the last two as it passes them.
They are then the first to be overwritten, except at its checkpoints, from which other requests are likely to go on.
"""

import hashlib
from array import array
from collections.abc import Iterable
from itertools import product

from warploom.engine.layout import WHOLE, Layout
from warploom.engine.pool import BlockPool, Key
from warploom.engine.sequence import NO_BLOCK, Chunk, Sequence


class KVCache:
    def __init__(self, layout: Layout, blocks: int, prefix_cache: bool = True) -> None:
        self.layout, self.pool, self.prefix_cache = layout, BlockPool(blocks), prefix_cache
        self.page_tokens, self.paged = layout.page_tokens, len(layout.reaches)
        self.reaches = layout.reaches + [1] * layout.state_blocks  # a snapshot goes by the name of the page before it
        self.windows = [(group, reach) for group, reach in enumerate(layout.reaches) if reach != WHOLE]
        self.recurrent = range(self.paged, len(self.reaches))

    def usage(self) -> float:
        return 1 - self.pool.free / len(self.pool.holders)

    def clear(self) -> None:
        self.pool = self.pool.emptied()

    def admit(self, sequence: Sequence, beside: list[Chunk], step_tokens: int) -> bool:
        """Give it its cached prefix, unless it had better wait. beside: the step so far, of at most step_tokens."""
        pool, blocks = self.pool, self.layout.blocks
        pages, branch, found = self._find(sequence)
        if not pool.checked and not all(map(pool.may_share, found.values())):
            return False
        if pages < self._shareable(sequence):
            digest = self._digest(sequence, pages)
            if any(self._completes(chunk, pages, digest) for chunk in beside):
                return False  # it can share that page in the next step
        # Those that run get the rest of their prompts and a spare page, or the newcomer would soon be preempted.
        owed = len(beside) * self.paged + sum(
            blocks(other.length, step_tokens) - blocks(end, step_tokens)
            for other, _, end, _ in beside
            if end < other.length
        )
        held = sum(pool.is_held(key) for (_, group), key in found.items() if group < self.paged)
        if blocks(sequence.length, step_tokens) - held + owed > pool.free:
            return False
        sequence.block_table = array("i", [NO_BLOCK]) * (pages * self.paged)
        borrowed, sequence.load = pool.borrow(list(found.values()))
        for (page, group), block in zip(found, borrowed, strict=True):
            if group < self.paged:
                sequence.block_table[page * self.paged + group] = block
            else:
                sequence.state.append(block)
        sequence.checkpoints |= {pages, branch, self._shareable(sequence)}
        sequence.complete = sequence.borrowed = sequence.snapshot = pages
        sequence.computed = sequence.reserved = pages * self.page_tokens
        sequence.first_own = min(sequence.first_own, pages)
        sequence.reused_tokens += sequence.computed
        if not sequence.preemptions:
            sequence.cached_tokens = sequence.computed
        return True

    def chunk_end(self, sequence: Sequence, budget: int) -> int:
        """A snapshot can be taken only where a chunk ends, so that is at a checkpoint, or if possible with a page."""
        start, page = sequence.computed, self.page_tokens
        end = min(sequence.length, start + budget)
        if not (self.recurrent and self._shares(sequence)):
            return end
        stops = sequence.checkpoints | ({end // page} if end < sequence.length else set())
        return min([end, *(stop * page for stop in stops if stop * page > start)])

    def reserve(self, sequence: Sequence, end: int, later: int) -> bool:
        """Make room for a chunk that goes past what is reserved, if there is enough. later: chunks still to plan."""
        pool, pages, state = self.pool, self.layout.pages(end), sequence.state
        count = pages * self.paged - len(sequence.block_table)
        # At the end of a page the state stays behind as a snapshot, if there is room or another sequence reads it.
        moves = not state or (sequence.computed == sequence.reserved and self._shares(sequence))
        if state and count + len(state) + later * self.paged > pool.free:
            moves = any(pool.holders[block] > 1 for block in state)
        if count + moves * len(self.recurrent) > pool.free:
            return False
        if not moves:
            for block in state:
                pool.unpublish(block)
        elif self.recurrent:
            self._leave_snapshot(sequence)
        sequence.block_table.extend([pool.take() for _ in range(count)])
        sequence.reserved = pages * self.page_tokens
        return True

    def _leave_snapshot(self, sequence: Sequence) -> None:
        """The newest is kept, for a preemption or the next turn of a chat, in place of the one before."""
        if sequence.snapshot not in sequence.checkpoints:
            self.pool.demote(self._keys(sequence, [sequence.snapshot - 1], self.recurrent))
        sequence.snapshot = sequence.computed // self.page_tokens
        sequence.source, sequence.state = sequence.state, [self.pool.take() for _ in self.recurrent]

    def commit(self, chunks: list[Chunk]) -> list[Key]:
        """Take the chunks as computed. Returns what to withdraw, should their step prove worthless."""
        published: list[Key] = []
        page = self.page_tokens
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.computed = end = chunk.end
            if sequence.complete < end // page and sequence.complete < (pages := self._known_pages(chunk)):
                if self._shares(sequence):
                    published += self._publish(chunk, pages)
                self._slide(sequence, pages)
            if sequence.source:
                self.pool.release(sequence.source)
                sequence.source = []
        return published

    def _publish(self, chunk: Chunk, pages: int) -> list[Key]:
        sequence, boundary = chunk.sequence, pages * self.page_tokens
        keys = self._keys(sequence, range(sequence.complete, pages), range(self.paged))
        blocks = sequence.block_table[sequence.complete * self.paged : pages * self.paged].tolist()
        # In decoding, the host has a page's last token only a step after it was computed.
        if snapshot := sequence.state if chunk.end == boundary else sequence.source if chunk.start == boundary else []:
            keys += self._keys(sequence, [pages - 1], self.recurrent)
        for block, key in zip(blocks + snapshot, keys, strict=True):
            self.pool.publish(block, key)
        return keys

    def _slide(self, sequence: Sequence, pages: int) -> None:
        """So many of its pages are now complete. It lets go of those that the next one does not see."""
        table = sequence.block_table
        for group, reach in self.windows:
            for page in range(max(0, sequence.complete - reach), pages - reach):
                passed = not any(stop - reach <= page < stop for stop in sequence.checkpoints)
                self.pool.release([table[page * self.paged + group]], passed=passed)
                table[page * self.paged + group] = NO_BLOCK
        sequence.complete = pages

    def release(self, sequence: Sequence) -> None:
        blocks = (*sequence.block_table, *sequence.state)
        self.pool.release(block for block in reversed(blocks) if block != NO_BLOCK)  # a page needs those before it
        sequence.block_table, sequence.state = array("i"), []

    def confirm(self, sequence: Sequence) -> None:
        """Its logits were finite. If they were not with borrowed pages, then those pages were the cause."""
        if sequence.suspected:
            self._withdraw(sequence, range(sequence.suspected))
            keys = self._keys(sequence, range(sequence.complete), range(self.paged))
            for block, key in zip(sequence.block_table, keys, strict=False):  # its own take their place
                if block != NO_BLOCK:
                    self.pool.publish(block, key)
        sequence.borrowed = sequence.suspected = 0

    def reject(self, sequence: Sequence) -> bool:
        """Its logits were not finite. Returns whether it deserves another run, in which it will share nothing.

        A NaN spoils even the earlier positions of its chunk, as 0 x NaN, so no page that it wrote can be trusted. Nor
        can it be blamed while it borrows: a page is shared before the logits of its writer are known, if they ever are.
        """
        if self._shares(sequence):
            self._withdraw(sequence, range(sequence.first_own, sequence.complete))
        sequence.suspected, sequence.borrowed = sequence.borrowed, 0
        return bool(sequence.suspected)

    def awaits_check(self, sequence: Sequence) -> bool:
        """Whether it would share a block whose weights have yet to be checked."""
        *_, found = self._find(sequence)
        return not all(map(self.pool.may_share, found.values()))

    def _withdraw(self, sequence: Sequence, pages: range) -> None:
        self.pool.withdraw(self._keys(sequence, pages, range(len(self.reaches))))

    def _shares(self, sequence: Sequence) -> bool:
        return self.prefix_cache and not sequence.suspected

    def _shareable(self, sequence: Sequence) -> int:
        """Of its pages. The last token is always computed, for its logits, and so never lies in a shared page."""
        reuses = self._shares(sequence) and sequence.prompt_top is None
        return (sequence.length - 1) // self.page_tokens if reuses else 0

    def _known_pages(self, chunk: Chunk) -> int:
        """How many pages are full after the chunk, of tokens that the host has."""
        return (chunk.end - (chunk.source is not None)) // self.page_tokens

    def _completes(self, chunk: Chunk, page: int, digest: bytes) -> bool:
        sequence = chunk.sequence
        # An empty chunk's sequence is waiting for pages from host memory, and will then write the rest.
        pages = self._known_pages(chunk) if chunk.start < chunk.end else self._shareable(sequence)
        writes = sequence.complete <= page < pages and self._shares(sequence)
        return writes and self._digest(sequence, page) == digest

    def _digest(self, sequence: Sequence, page: int) -> bytes:
        """Stands for all the tokens up to the end of that page."""
        digests = sequence.digests
        while (known := len(digests)) <= page:
            tokens = sequence.tokens[known * self.page_tokens : (known + 1) * self.page_tokens]
            digests.append(hashlib.sha256((digests[-1] if known else b"") + tokens.tobytes()).digest())
        return digests[page]

    def _keys(self, sequence: Sequence, pages: Iterable[int], groups: range) -> list[Key]:
        return list(product([self._digest(sequence, page) for page in pages], groups))

    def _find(self, sequence: Sequence) -> tuple[int, int, dict[tuple[int, int], Key]]:
        """The pages of its longest cached prefix; those that full attention alone would allow, after which it branches
        off from an earlier request; and the prefix's keys, by page and group.
        """
        groups = list(enumerate(self.reaches))
        branch = self._longest(sequence, self._shareable(sequence), [each for each in groups if each[1] == WHOLE])
        pages = self._longest(sequence, branch, [each for each in groups if each[1] != WHOLE])
        needed = ((page, group) for group, reach in groups for page in range(max(0, pages - reach), pages))
        return pages, branch, {(page, group): (sequence.digests[page], group) for page, group in needed}

    def _longest(self, sequence: Sequence, pages: int, groups: list[tuple[int, int]]) -> int:
        """The most pages, up to so many, after which each of these groups has all that it reaches."""
        known = self.pool.known
        while True:
            needed = ((page, group) for group, reach in groups for page in range(max(0, pages - reach), pages))
            missing = next((page for page, group in needed if (self._digest(sequence, page), group) not in known), None)
            if missing is None:
                return pages
            pages = missing
