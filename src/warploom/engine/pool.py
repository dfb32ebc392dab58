"""The cache's blocks: who holds them, which can be found again, and which to overwrite next."""

from collections import OrderedDict
from collections.abc import Container, Iterable

Key = tuple[bytes, int]  # the digest of the tokens up to the end of a page, and a group of layers


class BlockPool:
    """A block is written only by the one sequence that took it. Once complete it may be published, and so shared.

    After a gap, in which the weights may have been written, older blocks are not shared until the weights are checked.
    """

    def __init__(self, blocks: int) -> None:
        self.holders = [0] * blocks
        # Those that nobody holds, in the order in which they are taken. The last two kinds are published.
        self.blank = list(reversed(range(blocks)))
        self.passed: OrderedDict[int, None] = OrderedDict()  # of use only to a request that branches off midway
        self.kept: OrderedDict[int, None] = OrderedDict()
        self.by_key: dict[Key, int] = {}
        self.keys: dict[int, Key] = {}
        self.known: Container[Key] = self.by_key  # all that can be borrowed
        self.checked = True
        self.fresh: set[int] = set()  # published since the last gap, and before the check
        self.orphans: set[int] = set()  # whose weights were never checked before the next gap

    @property
    def free(self) -> int:
        return len(self.blank) + len(self.passed) + len(self.kept)

    def emptied(self) -> "BlockPool":
        return BlockPool(len(self.holders))

    def take(self) -> int:
        if not self.blank:
            self.unpublish(next(iter(self.passed or self.kept)))
        block = self.blank.pop()
        self.holders[block] = 1
        return block

    def share(self, block: int) -> int:
        self.passed.pop(block, None)
        self.kept.pop(block, None)
        self.holders[block] += 1
        return block

    def is_held(self, key: Key) -> bool:
        return key in self.by_key and self.holders[self.by_key[key]] > 0

    def borrow(self, keys: list[Key]) -> tuple[list[int], int]:
        """Their blocks, and the load from host memory that those need. It is 0 for none, as it always is here."""
        return [self.share(self.by_key[key]) for key in keys], 0

    def is_loaded(self, load: int, *, wait: bool) -> bool:
        """wait: make it so for the step that is being planned, which will wait on the device."""
        return True

    def precede_step(self) -> None:
        """Queue what must come before the step that has been planned."""

    def release(self, blocks: Iterable[int], *, passed: bool = False) -> None:
        for block in blocks:
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if block in self.keys:
                (self.passed if passed else self.kept)[block] = None
            else:
                self.blank.append(block)

    def demote(self, keys: Iterable[Key]) -> None:
        self.release([self.share(self.by_key[key]) for key in keys if key in self.by_key], passed=True)

    def publish(self, block: int, key: Key) -> None:
        """In place of any copy that nobody holds, which would be overwritten sooner."""
        if (copy := self.by_key.get(key)) is not None:
            if self.holders[copy]:
                return
            self.unpublish(copy)
        self.by_key[key], self.keys[block] = block, key
        if not self.checked:
            self.fresh.add(block)

    def unpublish(self, block: int) -> None:
        """Whoever holds it keeps it, but nobody finds it again."""
        if block in self.keys:
            del self.by_key[self.keys.pop(block)]
            self.fresh.discard(block)
            self.orphans.discard(block)
            self.release([self.share(block)])

    def withdraw(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key in self.by_key:
                self.unpublish(self.by_key[key])

    def may_share(self, key: Key) -> bool:
        return self.checked or self.by_key[key] in self.fresh

    def note_gap(self) -> None:
        self.orphans |= self.fresh
        self.checked, self.fresh = False, set()

    def note_check(self, *, same_weights: bool) -> None:
        """same_weights: as at the check before."""
        for block in list(self.orphans if same_weights else self.keys.keys() - self.fresh):
            self.unpublish(block)
        self.checked, self.fresh = True, set()
