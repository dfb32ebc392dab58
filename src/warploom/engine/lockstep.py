"""Giving the core of every rank the same inbox, out of what their callers have done.

Before each step the ranks exchange their news, and each merges it in the same way. An idle engine says nothing.
"""

import hashlib
import time
from collections import deque
from itertools import chain
from typing import Any, NamedTuple

from warploom.engine.messages import Abort, Add, Drawn, Message, RequestId, Signal
from warploom.engine.tp_group import Facts, TPGroup, difference


def _digest(items: list[Any]) -> bytes:
    return hashlib.sha256(repr(items).encode()).digest()


class Call(NamedTuple):
    """One `generate` or `submit`. One that was refused adds nothing, but keeps its place among the other ranks'."""

    adds: list[Add]
    stops: tuple[str, ...] = ()
    follows_gap: bool = False

    def messages(self) -> list[Message]:
        return [Signal.CHECK_WEIGHTS, *self.adds] if self.follows_gap else [*self.adds]

    def facts(self) -> Facts:
        """Which must be the same on every rank."""
        facts: Facts = {"the number of prompts that were accepted": len(self.adds)}
        for first in self.adds[:1]:
            facts |= {
                "the prompts": _digest([hashlib.sha256(add.prompt).digest() for add in self.adds]),
                "max_new_tokens": first.max_new_tokens,
                **first.sampling._asdict(),
                "seed": _digest([None if isinstance(add.seed, Drawn) else add.seed for add in self.adds]),
                "json_schema or regex": _digest([*{add.grammar: at for at, add in enumerate(self.adds)}.items()]),
                "stop": self.stops,
                "stop_token_ids or ignore_eos": sorted(first.stop_tokens),
            }
        return facts


class Lockstep:
    """A call starts once every rank has made it. Any one rank can cancel a request, pause them all, or close."""

    def __init__(self, tp: TPGroup) -> None:
        self.tp = tp
        self.calls: deque[Call] = deque()  # this rank's, which not every rank has made yet
        # The rest is the same on every rank.
        self.told: list[deque[tuple[Facts, list[int], bool]]] = [deque() for _ in range(tp.size)]
        self.started = 0  # calls
        self.aborted: list[RequestId] = []  # of later calls
        self.history = 0  # a hash of every token and stop string so far
        self.unexcused_since: float | None = None  # some rank has been a pause behind, with none inside one

    @property
    def awaiting(self) -> bool:
        """One thread may drive all local ranks. If one refuses its call, the others will never get theirs."""
        return any(call.adds for call in self.calls) if self.tp.local else bool(self.calls)

    def note(self, tokens: list[int], stopped: list[RequestId]) -> None:
        self.history = hash((self.history, *tokens, *stopped))

    def agree(self, aborted: list[RequestId], pauses: tuple[bool, int], closing: bool) -> tuple[list[Message], str]:
        """The inbox, and why the engine is closed, if it is. pauses: whether in one, and how many there have been."""
        self.tp.check()  # or the step that has just finished may have sampled nonsense
        untold = list(self.calls)[len(self.told[self.tp.rank]) :]
        new = [(call.facts(), [int(add.seed) for add in call.adds], call.follows_gap) for call in untold]
        news = self.history, new, aborted, *pauses, closing and not self.awaiting
        histories, calls, aborts, inside, counts, closes = zip(*self.tp.link.exchange(news), strict=True)
        if len(set(histories)) > 1:
            raise RuntimeError("the ranks disagree on their requests' tokens or ends: are their tokenizers the same?")
        inbox: list[Message] = [Signal.PAUSE] if self._paused(inside, counts) else []
        for told, theirs in zip(self.told, calls, strict=True):
            told.extend(theirs)
        while all(self.told):
            inbox += self._start(self.calls.popleft())
        if ids := [*self.aborted, *chain(*aborts)]:
            inbox.append(Abort(ids))
            self.aborted = [id for id in ids if id[0] >= self.started]
        return inbox, f"the engine is closed: rank {closes.index(True)} closed it" if any(closes) else ""

    def _start(self, call: Call) -> list[Message]:
        self.started += 1
        facts, seeds, gaps = zip(*(told.popleft() for told in self.told), strict=True)
        call = call._replace(follows_gap=any(gaps))
        if unlike := difference(dict(enumerate(facts))):
            error = f"every rank must make the same calls, but {unlike}"
            return [*call.messages(), Abort([add.id for add in call.adds], error)]
        adds = [add._replace(seed=seed) for add, seed in zip(call.adds, seeds[0], strict=True)]
        return call._replace(adds=adds).messages()

    def _paused(self, inside: tuple[bool, ...], counts: tuple[int, ...]) -> bool:
        """Ranks go on once each has had as many pauses."""
        if any(inside) or len(set(counts)) == 1:
            self.unexcused_since = None
            return any(inside)
        self.unexcused_since = self.unexcused_since or time.monotonic()
        if time.monotonic() - self.unexcused_since > self.tp.link.seconds:
            raise RuntimeError(f"another rank has paused its engine, but rank {counts.index(min(counts))} has not")
        return True
