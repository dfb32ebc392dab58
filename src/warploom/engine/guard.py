"""Keeping cached pages with the weights that made them, where those are a caller's.

The caller may write them in a gap: while no request is wanted, or in a pause. Such a write may leave no trace, so the
weights are checksummed once between two gaps. Whatever the device did counts only if a request was still wanted when
it had finished, since a cancelled request's steps run on while its caller is already writing.
"""

from collections.abc import Callable
from typing import Any

from warploom.engine.scheduler import Scheduler, Step
from warploom.models.watch import ModelWatch

_QUICK_BYTES = 1 << 24  # whose checksum is not worth putting off


class WeightsDiffer(ValueError):
    """Between the ranks of one engine."""


class WeightGuard:
    """For the engine's thread. In a sharded engine every rank makes the same calls, and comes to the same result."""

    def __init__(self, watch: ModelWatch, scheduler: Scheduler, exchange: Callable[[Any], list[Any]] | None) -> None:
        """exchange: gives every rank's value. Ranks compare their weights before they compute with them."""
        self.watch, self.scheduler, self.exchange = watch, scheduler, exchange or (lambda value: [value])
        self.checks = bool(exchange) or scheduler.prefix_cache
        self.at_once = bool(exchange) or watch.nbytes <= _QUICK_BYTES
        self.checksum: int | None = None
        self.answered = False  # since the last gap

    def after_gap(self) -> None:
        """With no step in flight."""
        self.answered = False
        self.scheduler.restart_running()
        if self.checks:
            self.scheduler.pool.note_gap()

    def trusts(self, step: Step, still_wanted: bool) -> bool:
        """Of a step that has finished."""
        self.answered |= bool(step.sampled)
        return all(self.exchange(still_wanted))

    def check_is_due(self) -> bool:
        """Behind the first token, unless that needs a page from before the gap."""
        return not self.scheduler.pool.checked and (self.at_once or self.answered or self.scheduler.awaits_check())

    def check(self, still_wanted: Callable[[], bool]) -> None:
        checksum = self.watch.checksum()
        checksums, wanted = zip(*self.exchange((checksum, still_wanted())), strict=True)
        if not all(wanted):
            return
        if others := [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]:
            raise WeightsDiffer(
                f"every rank must have the same model, but ranks 0 and {others[0]} differ in the weights"
            )
        self.scheduler.pool.note_check(same_weights=checksum == self.checksum)
        self.checksum = checksum
