"""Proves every interleaving correct from one of them.

Roles never branch, so schedules can differ only in which phase a signal or a wait falls in, and in the order of
accesses. One run records each event's causal past: its role's earlier actions and, through each wait, the signals of
the phase that it saw end. If

1. each signal has in its past a wait that saw the previous phase end, it can fall in no other phase;
2. each wait that saw phase n end has the end of phase n - 1 in its role's past, and is itself in the past of the end
   of phase n + 1, it can see no other phase;

then, by induction on the first event to differ, all schedules have the same causal order. It remains that

3. this order holds between any two accesses that conflict, and each read finds its own step;
4. whatever touches a block is in the past of that block's exit.

Where a condition fails, running the pasts of the events concerned breaks a rule. The exception is a phase that a
surplus of bytes keeps from ending, since fewer landings may end it; the caller then searches.

A set of events is an int with a bit for each tick of the run. That is a vector clock in unary, joined by one `|`.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from warploom.pipeline.checker.program import Event, Program
from warploom.pipeline.protocol import MAX_BYTES


class _Suspicion(Exception):
    """Running the causal past of each of `first`, and then of `last`, should show a fault."""

    def __init__(self, first: list[int], last: list[int]) -> None:
        self.first, self.last = first, last


@dataclass(slots=True)
class _Phase:
    pending: int
    number: int = 0
    previous: "_Phase | None" = None
    expected: int = 0
    landed: int = 0
    signals: list[int] = field(default_factory=list)
    past: int = 0  # of its signals, and so of its end
    waits: int = 0  # that passed while it ran
    blocked: list[int] = field(default_factory=list)


class _Run:
    def __init__(self, program: Program) -> None:
        self.program, self.events = program, program.events
        self.order: list[int] = []  # the event of each tick
        self.saw: dict[int, list[int]] = {}  # for each wait, the signals of the phase that it saw end
        self.pcs = list(program.starts)
        self.pasts = [0] * len(program.roles)
        self.ready = deque(range(len(program.roles)))
        self.groups: list[deque[int]] = [deque() for _ in program.roles]  # ticks of unfinished wgmma groups
        self.phases = [_Phase(arrivals) for arrivals in program.arrivals]
        self.visits = [0] * program.protocol.blocks  # by peers and by copies
        # An access is recorded at the event that ends it: a landing for a copy, an mma_wait for a group.
        self.written = [-1] * len(program.cells)  # the tick of the last write
        self.reads = [0] * len(program.cells)  # since then
        self.region_accesses = [0] * len(program.overlapping)
        self.clobbered = [-1] * len(program.overlapping)  # the tick of the last write to an overlapping region

    def run(self) -> None:
        while self.ready:
            self._advance(self.ready.popleft())
        if self.pcs != self.program.ends:
            raise _Suspicion([], self.order)
        for block, visits in enumerate(self.visits):
            last, past = [], 0
            for index, role in enumerate(self.program.roles):
                if role.block == block and role.actions:
                    last.append(self.program.ends[index] - 1)
                    past |= self.pasts[index]
            if late := visits & ~past:
                raise _Suspicion(last, [self._earliest(late)])

    def _advance(self, role: int) -> None:
        at, end, past = self.pcs[role], self.program.ends[role], self.pasts[role]
        events, order, home = self.events, self.order, self.program.roles[role].block
        while at < end:
            event = events[at]
            kind = event.kind
            if kind == "wait" and (phase := self.phases[event.barrier]).number & 1 == event.value:
                phase.blocked.append(role)
                break
            bit = 1 << len(order)
            order.append(at)
            past |= bit
            if kind == "wait":
                past = self._wait(at, event, bit, past)
            elif kind == "arrive" or kind == "expect":
                self._signal(at, event, past)
            elif kind == "copy":
                self._copy(at, past)
            elif kind == "write":
                self._write(at, event.data[0][0], bit, past)
            elif kind == "mma_wait":
                self._finish_groups(event, bit)
            else:
                self._read(at, event, bit, past)
            if event.block != home and kind != "copy":
                self.visits[event.block] |= bit
            at += 1
        self.pcs[role], self.pasts[role] = at, past
        if at == end and self.groups[role]:
            raise _Suspicion([], [end - 1])

    def _wait(self, at: int, event: Event, bit: int, past: int) -> int:
        phase = self.phases[event.barrier]
        phase.waits |= bit
        if not (ended := phase.previous):
            return past
        self.saw[at] = ended.signals
        if (older := ended.previous) and older.past & past != older.past:
            raise _Suspicion(self.program.before(at), older.signals)
        return past | ended.past

    def _signal(self, at: int, event: Event, past: int) -> None:
        phase = self.phases[event.barrier]
        if phase.previous and not phase.waits & past:
            raise _Suspicion(phase.previous.signals, [at])
        phase.signals.append(at)
        phase.past |= past
        if event.kind == "arrive":
            phase.pending -= event.value
        elif event.kind == "land":
            phase.landed += event.value
        else:
            phase.pending -= 1
            phase.expected += event.value
            if phase.expected > MAX_BYTES:  # too many if no copy lands meanwhile
                raise _Suspicion([], [each for each in phase.signals if self.events[each].kind == "expect"])
        if phase.pending < 0 or phase.landed - phase.expected > MAX_BYTES:
            raise _Suspicion([], phase.signals)
        if phase.pending or phase.landed != phase.expected:
            return
        if late := phase.waits & ~phase.past:
            raise _Suspicion(self.program.before(self._earliest(late)), phase.signals)
        if phase.previous:
            phase.previous.previous = None  # one phase of history is enough, and pasts are large
        self.phases[event.barrier] = _Phase(self.program.arrivals[event.barrier], phase.number + 1, phase)
        self.ready.extend(phase.blocked)

    def _copy(self, at: int, past: int) -> None:
        """It lands at once in this run, but outside its role's past, which is what lets it land at any later time."""
        for landing in self.program.landings[at]:
            event, bit = self.events[landing], 1 << len(self.order)
            self.order.append(landing)
            self.visits[event.block] |= bit
            self._write(at, event.data[0][0], bit, past)
            self._signal(landing, event, past | bit)

    def _write(self, at: int, cell: int, bit: int, past: int) -> None:
        earlier, region, tick = self.reads[cell], self.program.region[cell], len(self.order) - 1
        if self.written[cell] >= 0:
            earlier |= 1 << self.written[cell]
        for other in self.program.overlapping[region]:
            self.clobbered[other] = tick
            if accesses := self.region_accesses[other]:
                earlier |= accesses
        if earlier & past != earlier:
            raise _Suspicion(self.program.before(self._earliest(earlier & ~past)), [at])
        self.written[cell], self.reads[cell] = tick, 0
        if self.program.overlapping[region]:
            self.region_accesses[region] |= bit

    def _read(self, at: int, event: Event, bit: int, past: int) -> None:
        for cell, step in event.data:
            tick = self._last_write(cell)
            if tick < 0:
                raise _Suspicion([], [at])
            if not past >> tick & 1 or (cell, step) not in self.events[self.order[tick]].data:
                raise _Suspicion(self.program.before(self.order[tick]), [at])
        if event.kind == "mma":
            self.groups[event.role].append(len(self.order) - 1)
        else:
            self._record_reads(event, bit)

    def _finish_groups(self, event: Event, bit: int) -> None:
        groups = self.groups[event.role]
        while len(groups) > event.value:
            began = groups.popleft()
            group = self.events[self.order[began]]
            for cell, _ in group.data:
                if (tick := self._last_write(cell)) > began:
                    write = self.order[tick]
                    raise _Suspicion([self.order[began]], [self.program.copy_of.get(write, write)])
            self._record_reads(group, bit)

    def _record_reads(self, event: Event, bit: int) -> None:
        for cell, _ in event.data:
            self.reads[cell] |= bit
            if self.program.overlapping[region := self.program.region[cell]]:
                self.region_accesses[region] |= bit

    def _last_write(self, cell: int) -> int:
        return max(self.written[cell], self.clobbered[self.program.region[cell]])

    def _earliest(self, events: int) -> int:
        return self.order[(events & -events).bit_length() - 1]

    def schedule(self, *stages: list[int]) -> Iterator[int]:
        """The causal past of each stage in turn, and nothing else."""
        done: set[int] = set()
        for stage in stages:
            needed, unvisited = set(), list(stage)
            while unvisited:
                if (at := unvisited.pop()) not in needed and at not in done:
                    needed.add(at)
                    unvisited += self.program.before(at) + self.saw.get(at, [])
            yield from (at for at in self.order if at in needed)
            done |= needed


def suspect_schedules(program: Program) -> list[Iterator[int]]:
    """None at all is a proof that the program has no fault. Otherwise these should show one, the shorter first."""
    run = _Run(program)
    try:
        run.run()
    except _Suspicion as suspicion:
        return [run.schedule(suspicion.last), run.schedule(suspicion.first, suspicion.last)]
    return []
