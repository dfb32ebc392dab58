"""The KV cache: its memory, which sequence holds what, and the prefixes that can be found again.

Steps run in order, so a page counts as written, or can go to a new owner, as soon as the step that uses it is launched.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.engine.sequence import PAGE_TOKENS, Chunk, Sequence, pages_for
from warploom.ops.attention.paged import paged_attention


def page_bytes(kv_shapes: Iterable[tuple[int, int]], dtype: torch.dtype) -> int:
    """Of one page's keys and values, in all the layers."""
    return sum(PAGE_TOKENS * heads * (k + v) for heads, k, v, _ in kv_shapes) * dtype.itemsize


class PagedBatch(NamedTuple):
    """What one forward pass sees of the cache. Only `KVCache.fence` makes one."""

    tokens: Tensor
    layers: list[tuple[Tensor, ...]]
    block_table: Tensor
    lengths: Tensor
    query_starts: Tensor | None  # None when each sequence has one token

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        cached = *self.layers[layer], self.block_table, self.lengths
        return paged_attention(q, *cached, query_starts=self.query_starts, k=k, v=v, constant_cache=True, **options)


class PagePool:
    """A page is written only by the one sequence that took it. Once full it may be published, and so shared.

    After a gap, in which the weights may have been written, older pages are not shared until the weights are checked.
    """

    def __init__(self, pages: int) -> None:
        self.holders = [0] * pages
        self.free = OrderedDict.fromkeys(range(pages))  # next to be taken first; published ones keep their contents
        self.by_digest: dict[bytes, int] = {}
        self.digests: dict[int, bytes] = {}
        self.checked = True
        self.fresh: set[int] = set()  # published since the last gap, and before the check
        self.orphans: set[int] = set()  # whose weights were never checked before the next gap

    def take(self) -> int:
        page, _ = self.free.popitem(last=False)
        self._unpublish(page)
        self.holders[page] = 1
        return page

    def share(self, page: int) -> int:
        self.free.pop(page, None)
        self.holders[page] += 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        """Published pages are overwritten last, in the order of their release."""
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self.digests)

    def publish(self, page: int, digest: bytes) -> None:
        if self.by_digest.setdefault(digest, page) == page:
            self.digests[page] = digest
            if not self.checked:
                self.fresh.add(page)

    def _unpublish(self, page: int) -> None:
        if page in self.digests:
            del self.by_digest[self.digests.pop(page)]
            self.fresh.discard(page)
            self.orphans.discard(page)

    def withdraw(self, digests: Iterable[bytes]) -> None:
        """Whoever holds these pages keeps them, but nobody finds them again."""
        for digest in digests:
            if (page := self.by_digest.get(digest)) is not None:
                self._unpublish(page)
                if page in self.free:
                    self.free.move_to_end(page, last=False)

    def may_share(self, page: int) -> bool:
        return self.checked or page in self.fresh

    def note_gap(self) -> None:
        self.orphans |= self.fresh
        self.checked, self.fresh = False, set()

    def note_check(self, *, same_weights: bool) -> None:
        """same_weights: as at the check before."""
        stale = self.orphans if same_weights else self.digests.keys() - self.fresh
        self.withdraw([self.digests[page] for page in stale])
        self.checked, self.fresh = True, set()


def _known_pages(chunk: Chunk) -> int:
    """How many pages are full after the chunk, of tokens that the host has."""
    return (chunk.end - (chunk.source is not None)) // PAGE_TOKENS


def _completes(chunk: Chunk, index: int, digest: bytes) -> bool:
    return chunk.sequence.published <= index < _known_pages(chunk) and chunk.sequence.digest(index) == digest


class KVCache:
    def __init__(self, kv_shapes: Iterable[tuple[int, int]], pages: int, like: Tensor, prefix_cache: bool = True):
        """kv_shapes: each layer's KV heads and head size. like: has the dtype and the device."""
        self.layers = [
            [like.new_empty(pages, PAGE_TOKENS, heads, dim) for dim in dims] for heads, *dims, _ in kv_shapes
        ]
        self.pool, self.prefix_cache = PagePool(pages), prefix_cache

    def fence(
        self, ids: Tensor, sources: Tensor, block_table: Tensor, lengths: Tensor, query_starts: Tensor | None
    ) -> PagedBatch:
        """Begin a forward pass of the tokens `ids[sources]`.

        Our kernels overlap by PDL, and with `constant_cache` attention reads pages before the kernel ahead has ended.
        So an ordinary kernel, which waits for all earlier writes, must part two passes. The gather is that kernel.
        """
        return PagedBatch(ids.index_select(0, sources), self.layers, block_table, lengths, query_starts)

    def usage(self) -> float:
        return 1 - len(self.pool.free) / len(self.pool.holders)

    def clear(self) -> None:
        self.pool = PagePool(len(self.pool.holders))

    def reserve(self, sequence: Sequence) -> bool:
        """Make room for all of its tokens, if there is enough."""
        if (count := pages_for(sequence.length) - len(sequence.block_table)) > len(self.pool.free):
            return False
        sequence.block_table.extend(self.pool.take() for _ in range(count))
        sequence.reserved = len(sequence.block_table) * PAGE_TOKENS
        return True

    def admit(self, sequence: Sequence, beside: list[Chunk]) -> bool:
        """Give it its cached prefix and room for the rest, unless it had better wait. beside: the step so far."""
        pool, found = self.pool, self._find(sequence)
        if not pool.checked and not all(map(pool.may_share, found)):
            return False
        if (index := len(found)) < self._shareable(sequence) and any(
            _completes(chunk, index, sequence.digest(index)) for chunk in beside if self._shares(chunk.sequence)
        ):
            return False  # it can share that page in the next step
        # A spare page for each that runs already, or the newcomer would soon be preempted.
        if pages_for(sequence.length) + len(beside) - sum(pool.holders[page] > 0 for page in found) > len(pool.free):
            return False
        sequence.block_table.extend(map(pool.share, found))
        sequence.published = sequence.borrowed = len(found)
        sequence.computed, sequence.first_own = len(found) * PAGE_TOKENS, min(sequence.first_own, len(found))
        sequence.reused_tokens += sequence.computed
        return self.reserve(sequence)

    def commit(self, chunks: list[Chunk]) -> list[bytes]:
        """Take the chunks as computed. Returns what to withdraw, should their step prove worthless."""
        published = []
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.computed = end = chunk.end
            if sequence.published < end // PAGE_TOKENS and self._shares(sequence):
                for index in range(sequence.published, _known_pages(chunk)):
                    self.pool.publish(sequence.block_table[index], sequence.digest(index))
                    published.append(sequence.digest(index))
                    sequence.published += 1
        return published

    def release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.block_table))  # a page is of no use without those before it
        del sequence.block_table[:]
        sequence.reserved = 0

    def confirm(self, sequence: Sequence) -> None:
        """Its logits were finite. If they were not with borrowed pages, then those pages were the cause."""
        self.pool.withdraw(map(sequence.digest, range(sequence.suspected)))
        sequence.borrowed = sequence.suspected = 0

    def reject(self, sequence: Sequence) -> bool:
        """Its logits were not finite. Returns whether it deserves another run, in which it will share nothing.

        A NaN spoils even the earlier positions of its chunk, as 0 x NaN, so no page that it wrote can be trusted. Nor
        can it be blamed while it borrows: a page is shared before the logits of its writer are known, if they ever are.
        """
        self.pool.withdraw(map(sequence.digest, range(sequence.first_own, sequence.published)))
        sequence.suspected, sequence.borrowed = sequence.borrowed, 0
        return bool(sequence.suspected)

    def awaits_check(self, sequence: Sequence) -> bool:
        """Whether it would share a page whose weights have yet to be checked."""
        return not all(map(self.pool.may_share, self._find(sequence)))

    def _shares(self, sequence: Sequence) -> bool:
        return self.prefix_cache and not sequence.suspected

    def _shareable(self, sequence: Sequence) -> int:
        """Of its pages. The last token is always computed, for its logits, and so never lies in a shared page."""
        return (sequence.length - 1) // PAGE_TOKENS if self._shares(sequence) else 0

    def _find(self, sequence: Sequence) -> list[int]:
        """The published pages that it begins with."""
        known, digests = self.pool.by_digest, map(sequence.digest, range(self._shareable(sequence)))
        return [known[digest] for digest in takewhile(known.__contains__, digests)]
