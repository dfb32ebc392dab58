"""Who holds each page of the cache, and which pages' contents can be found again by their tokens."""

from collections import OrderedDict
from collections.abc import Iterable

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A page is written only by the one sequence that took it. Once full it may be published, and so shared."""

    def __init__(self, pages: int) -> None:
        self.holders = [0] * pages
        self.free = OrderedDict.fromkeys(range(pages))  # next to be taken first; published ones keep their contents
        self.by_digest: dict[bytes, int] = {}
        self.digests: dict[int, bytes] = {}

    def take(self) -> int:
        page, _ = self.free.popitem(last=False)
        if page in self.digests:
            del self.by_digest[self.digests.pop(page)]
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
