"""Keeping cached pages with the weights that made them, where those are a caller's.

The caller may write them in a gap: while it wants no request, or in a pause. Such a write may leave no trace, so the
weights are checksummed once between two gaps. A cancelled request's steps run on while its caller is already writing.
So a step or a checksum counts only if one of its sequences outlives an inbox that was read after it had finished.
"""

from collections.abc import Callable, Iterable

from warploom.engine.scheduler import Scheduler
from warploom.engine.sequence import Sequence

_QUICK_BYTES = 1 << 24  # whose checksum is not worth putting off


class WeightGuard:
    def __init__(self, scheduler: Scheduler, checksums: Callable[[], list[int]], nbytes: int, *, sharded: bool) -> None:
        """checksums: every rank's, now. Ranks compare their weights before they compute with them."""
        self.scheduler, self.cache, self.checksums = scheduler, scheduler.cache, checksums
        self.checks, self.at_once = sharded or self.cache.prefix_cache, sharded or nbytes <= _QUICK_BYTES
        self.checksum: int | None = None
        self.unconfirmed: tuple[list[int], list[Sequence]] | None = None
        self.gap = False  # nothing may be launched until it has ended
        self.answered = False  # since the last gap

    def note_gap(self) -> None:
        self.gap, self.unconfirmed = True, None

    def end_gap(self) -> None:
        """With no step in flight. Running sequences start again, as preempted ones do."""
        self.gap = self.answered = False
        while self.scheduler.running:
            self.scheduler.requeue(self.scheduler.running[-1])
        if self.checks:
            self.cache.pool.note_gap()

    def check_is_due(self) -> bool:
        """Behind the first token, unless that needs a page from before the gap."""
        if self.gap or self.cache.pool.checked:
            return False
        first = next(iter(self.scheduler.waiting), None)
        return self.at_once or self.answered or bool(first and self.cache.awaits_check(first))

    def check(self, sequences: Iterable[Sequence]) -> None:
        self.unconfirmed = self.checksums(), list(sequences)

    def confirm(self) -> str | None:
        """After the inbox that follows a check. Returns why no request can run, if that is so."""
        (checksums, sequences), self.unconfirmed = self.unconfirmed or ([], []), None
        if all(sequence.finished for sequence in sequences):
            return None
        if others := [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]:
            return f"every rank must have the same model, but ranks 0 and {others[0]} differ in the weights"
        self.cache.pool.note_check(same_weights=checksums[0] == self.checksum)
        self.checksum = checksums[0]
        return None
