"""The exact rules, run on one schedule or on all. They define what a fault is: every trace goes through them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from warploom.pipeline.checker.program import ACCESSES, WRITES, Program
from warploom.pipeline.protocol import MAX_BYTES

_Item = TypeVar("_Item")


class Phase(NamedTuple):
    parity: int
    pending: int
    nbytes: int = 0  # negative while more have landed than are expected yet
    seen: bool = True  # some wait has seen the previous phase end


class State(NamedTuple):
    pcs: tuple[int, ...]  # program counters: each role's next event
    in_flight: frozenset[int]  # copies that have yet to land
    phases: tuple[Phase, ...]
    writers: tuple[int | None, ...]  # the last write or copy that began on each cell's bytes


class Violation(Exception):
    """Event `at` breaks a rule, perhaps together with `other`, on `cell`."""

    def __init__(self, rule: str, at: int = -1, other: int | None = None, cell: int = -1) -> None:
        self.rule, self.at, self.other, self.cell = rule, at, other, cell


class Failure(NamedTuple):
    violation: Violation
    state: State  # just before it
    schedule: list[int]  # with the event that breaks the rule


class Search(NamedTuple):
    failure: Failure | None = None
    states: int = 0
    cut_off: bool = False


def _with(items: tuple[_Item, ...], index: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:index], item, *items[index + 1 :])


class Machine:
    def __init__(self, program: Program) -> None:
        self.program, self.events = program, program.events
        phases = tuple(Phase(0, arrivals) for arrivals in program.arrivals)
        self.start = State(tuple(program.starts), frozenset(), phases, (None,) * len(program.cells))
        self._members = [
            [index for index, role in enumerate(program.roles) if role.block == block]
            for block in range(program.protocol.blocks)
        ]

    def next_actions(self, state: State) -> list[int]:
        return [at for at, end in zip(state.pcs, self.program.ends, strict=True) if at < end]

    def can_run(self, state: State, at: int) -> bool:
        event = self.events[at]
        if event.kind == "land":
            return at in state.in_flight
        return state.pcs[event.role] == at and (
            event.kind != "wait" or state.phases[event.barrier].parity != event.value
        )

    def choices(self, state: State) -> list[int]:
        return [at for at in self.next_actions(state) if self.can_run(state, at)] + sorted(state.in_flight)

    def is_stuck(self, state: State) -> bool:
        waiting = self.next_actions(state)
        return bool(waiting) and not state.in_flight and not any(self.can_run(state, at) for at in waiting)

    def has_exited(self, state: State, block: int) -> bool:
        return all(state.pcs[role] == self.program.ends[role] for role in self._members[block])

    def step(self, state: State, at: int) -> State:
        event = self.events[at]
        pcs, in_flight, phases, writers = state
        if event.kind != "copy" and self.has_exited(state, event.block):
            raise Violation("exited", at)
        if event.kind == "wait":
            phases = _with(phases, event.barrier, phases[event.barrier]._replace(seen=True))
        elif event.kind in ("arrive", "expect", "land"):
            phases = _with(phases, event.barrier, self._signal(state, at))
        elif event.kind in ACCESSES:
            writers = self._access(state, at)

        if event.kind == "land":
            return State(pcs, in_flight - {at}, phases, writers)
        if event.kind == "copy":
            in_flight = in_flight.union(self.program.landings[at])
        if at + 1 == self.program.ends[event.role] and self.program.unfinished[at]:
            raise Violation("unfinished", at, self.program.unfinished[at][0])
        return State(_with(pcs, event.role, at + 1), in_flight, phases, writers)

    def replay(self, schedule: Iterable[int]) -> Failure | None:
        """The first fault on this schedule. None if it has no fault, or cannot run."""
        state, done = self.start, []
        for at in schedule:
            if not self.can_run(state, at):
                return None
            done.append(at)
            try:
                state = self.step(state, at)
            except Violation as violation:
                return Failure(violation, state, done)
        return Failure(Violation("stuck"), state, done) if self.is_stuck(state) else None

    def search(self, limit: int, longest: int | None = None) -> Search:
        """Breadth first, so that a failure's schedule is a shortest one. Only small protocols end in time.

        Tries at most `limit` steps in all, on schedules of at most `longest` steps.
        """
        parents: dict[State, tuple[State, int] | None] = {self.start: None}

        def path(state: State) -> list[int]:
            schedule = []
            while link := parents[state]:
                state, at = link
                schedule.append(at)
            return schedule[::-1]

        level, depth = [self.start], 0
        while level:
            for state in level:
                if self.is_stuck(state):
                    return Search(Failure(Violation("stuck"), state, path(state)), len(parents))
            if depth == longest:
                break
            following = []
            for state in level:
                for at in self.choices(state):
                    if (limit := limit - 1) < 0:
                        return Search(None, len(parents), cut_off=True)
                    try:
                        reached = self.step(state, at)
                    except Violation as violation:
                        return Search(Failure(violation, state, [*path(state), at]), len(parents))
                    link = (state, at)
                    if parents.setdefault(reached, link) is link:
                        following.append(reached)
            level, depth = following, depth + 1
        return Search(None, len(parents))

    def _signal(self, state: State, at: int) -> Phase:
        event = self.events[at]
        parity, pending, nbytes, seen = state.phases[event.barrier]
        if not seen:
            raise Violation("unseen", at)
        if event.kind == "arrive":
            pending -= event.value
        elif event.kind == "expect":
            pending, nbytes = pending - 1, nbytes + event.value
        else:
            nbytes -= event.value
        if pending < 0:
            raise Violation("underflow", at)
        if abs(nbytes) > MAX_BYTES:
            raise Violation("bytes", at)
        if pending or nbytes:
            return Phase(parity, pending, nbytes)
        for other in self.next_actions(state):
            waiter = self.events[other]
            if waiter.kind == "wait" and waiter.barrier == event.barrier and waiter.value != parity:
                raise Violation("missed", at, other)
        return Phase(parity ^ 1, self.program.arrivals[event.barrier], seen=False)

    def _access(self, state: State, at: int) -> tuple[int | None, ...]:
        event, share_bytes, writers = self.events[at], self.program.share_bytes, state.writers
        writes = event.kind in WRITES
        if not writes:
            for cell, step in event.data:
                writer = writers[cell]
                if writer is None or (cell, step) not in self.events[writer].data:
                    raise Violation("stale", at, writer, cell)
        for other in self._accesses_under_way(state, at):
            if writes or self.events[other].kind in WRITES:
                for cell, _ in event.data:
                    if any(share_bytes(cell, theirs) for theirs, _ in self.events[other].data):
                        raise Violation("race", at, other, cell)
        for cell, _ in event.data if writes else ():
            if self.program.overlapping[self.program.region[cell]]:
                writers = tuple(at if share_bytes(cell, each) else old for each, old in enumerate(writers))
            else:
                writers = _with(writers, cell, at)
        return writers

    def _accesses_under_way(self, state: State, at: int) -> Iterator[int]:
        """An access that another role could make at this same moment counts: nothing orders the two."""
        yield from sorted(state.in_flight)
        for pc, start in zip(state.pcs, self.program.starts, strict=True):
            if pc > start:
                yield from self.program.unfinished[pc - 1]
        yield from (other for other in self.next_actions(state) if other != at and self.events[other].data)
