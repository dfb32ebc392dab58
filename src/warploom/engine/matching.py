"""Keeping each constrained sequence to its grammar, in the core."""

import os
import re
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from warploom.engine.sequence import Sequence

_MOST_THREADS = 8
_IDLE_SECONDS = 0.005  # that a core with nothing to run waits for a grammar, before it reads its inbox again
PLACE = re.compile(r"at (\d+)\(\d+\): (?:failed to compile JSON schema: )?")  # in the grammar, of an error
_LONGEST_CAUSE = 300


class Compiled(NamedTuple):
    matcher: Any  # llguidance's, at the start of an answer, for requests to copy
    mask: np.ndarray  # of the first token


def cause(error: str) -> str:
    """Of one of llguidance's errors, without the listing of the grammar or of its own state."""
    text = re.split(r"\n +\d+ \| |<non-verbose/>|<backtrace>", PLACE.sub("", error, count=1))[0]
    if "regex parse error" in text:  # which shows the whole pattern first
        text = text.rpartition("error: ")[2]
    return " ".join(text.replace("NoExtensionBias", "no token can match it").split())[:_LONGEST_CAUSE]


class _Matcher:
    def __init__(self, compiled: Compiled) -> None:
        self.state, self.mask = compiled.matcher.deep_copy(), compiled.mask

    def fill(self, row: np.ndarray) -> None:
        row[:] = self.mask[: len(row)]  # a tokenizer may have more tokens than the head


def _status(compiling: Future[Compiled]) -> str | None:
    """None until it has ended, and then its error or ""."""
    if not compiling.done():
        return None
    return repr(error) if (error := compiling.exception()) else cause(compiling.result().matcher.get_error())


class Matchers:
    """A matcher follows the tokens that the host has accepted, so preemption and retries leave it as it is."""

    def __init__(self) -> None:
        self.start: Callable[[str], Future[Compiled]]  # compiles a grammar; whoever has the tokenizer sets it
        self.gather: Callable[[Any], list[Any]] = lambda own: [own]  # from every rank
        self.compiling: dict[Sequence, Future[Compiled]] = {}
        self.matching: dict[Sequence, _Matcher] = {}

    def add(self, sequence: Sequence, grammar: str) -> None:
        try:
            self.compiling[sequence] = self.start(grammar)
        except Exception as error:  # such as having no thread to spare
            self.compiling[sequence] = Future()
            self.compiling[sequence].set_exception(error)

    def remove(self, sequence: Sequence) -> None:
        self.compiling.pop(sequence, None)
        self.matching.pop(sequence, None)

    def clear(self) -> None:
        self.compiling, self.matching = {}, {}

    def compiled(self, idle: bool) -> dict[Sequence, str]:
        """The sequences whose grammar every rank has now finished with, and its error or ""."""
        if idle:
            wait(self.compiling.values(), _IDLE_SECONDS, FIRST_COMPLETED)
        ranks = self.gather([*map(_status, self.compiling.values())])
        statuses = zip(self.compiling, *ranks, strict=True)
        ended = {sequence: max(errors) for sequence, *errors in statuses if None not in errors}
        for sequence, error in ended.items():
            compiling = self.compiling.pop(sequence)
            if not error:
                self.matching[sequence] = matcher = _Matcher(compiling.result())
                sequence.fill_mask = matcher.fill
        return ended

    def ends_with(self, sequence: Sequence, token: int) -> bool:
        """Take the token. Returns whether it completes the grammar, so that nothing can follow."""
        state = self.matching[sequence].state
        return state.consume_token(token) and state.is_stopped()

    @cached_property
    def _executor(self) -> Any:
        from llguidance import LLExecutor

        return LLExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))

    def compute_masks(self, sequences: list[Sequence]) -> dict[Sequence, str]:
        """For their next tokens, in parallel and giving up the GIL once. Returns the errors of those that failed."""
        from llguidance.numpy import fill_next_token_bitmask_par

        matchers = [self.matching[sequence] for sequence in sequences]
        masks = np.empty((len(matchers), len(matchers[0].mask)), np.int32)
        fill_next_token_bitmask_par(self._executor, [(each.state, row) for row, each in enumerate(matchers)], masks)
        errors = {}
        for sequence, matcher, mask in zip(sequences, matchers, masks, strict=True):
            matcher.mask = mask
            if matcher.state.is_error():
                errors[sequence] = cause(matcher.state.get_error())
        return errors
