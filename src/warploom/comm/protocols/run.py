"""Runs a scenario once, and judges it.

Until an alarm, the rules of `memory` make this run stand for all. A wait times out only when nothing else can move,
which is the same state in every schedule. A block that has failed signals no more, so to notice an alarm early can
only spoil more results. Here it arrives last, and so every result that any schedule leaves unspoiled is judged.
What a stalled rank does once it resumes is the exception: that is run in one order only.
"""

from collections import defaultdict, deque
from types import ModuleType
from typing import NamedTuple

from warploom.comm.call import ALGORITHMS
from warploom.comm.protocols import kernels
from warploom.comm.protocols.kernels import LOOK, TIMEOUT, Meeting
from warploom.comm.protocols.memory import VACANT, Actor, Cell, Fault, Flag, History, Steps, cells
from warploom.comm.protocols.world import Call, Rank, result, spelled
from warploom.pipeline.checker.describe import listed


class Scenario(NamedTuple):
    calls: tuple[tuple[Call, ...], ...]  # by rank
    doomed: int | None = None  # the call from which on no rank may have a result
    stall: tuple[int, int] | None = None  # a rank, and after how many steps it stops until the others have ended

    @property
    def lacks_a_rank(self) -> bool:
        return self.stall is not None or any(len(calls) == self.doomed for calls in self.calls)

    def __str__(self) -> str:
        ranks = defaultdict(list)
        for rank, calls in enumerate(self.calls):
            ranks[", ".join(map(str, calls))].append(rank)
        words = [f"On rank{'s' * (len(each) > 1)} {listed(each)}: {calls}." for calls, each in ranks.items()]
        return " ".join([*words, "Rank {} stalls after {} steps.".format(*self.stall)] if self.stall else words)


Task = tuple[Meeting, Steps]


class Run:
    def __init__(self, scenario: Scenario, code: ModuleType = kernels) -> None:
        self.scenario, self.code, self.history, self.world = scenario, code, History(), len(scenario.calls)
        self.ranks = [Rank(rank, self.world) for rank in range(self.world)]
        self.ready: deque[tuple[Task, str | None]] = deque()
        self.asleep: dict[Cell | Flag, list[Task]] = {}
        self.stalled: list[Task] = []
        self.stall = scenario.stall
        self.pasts, self.running = [0] * self.world, [0] * self.world
        self.steps = [0] * self.world  # in the first call
        self.doomed_launches = 0  # as a past

    def run(self) -> None:
        """Raises a Fault, if there is one."""
        for rank in range(self.world):
            self._launch(rank, 0)
        self._settle()
        if self.stall:
            self._check_alarms(self.stall[0])
            self.ready.extend((task, None) for task in self.stalled)
            self.stall = None
            self._settle()
        if self.scenario.stall or self.scenario.doomed is not None:
            self._check_alarms()
            if not self.scenario.lacks_a_rank and self.doomed_launches & ~self.history.alarm:
                raise Fault("false-alarm", "The alarm can reach a rank that is still in an earlier call.")
            return
        self.history.check_waits()
        for slot in (slot for rank in self.ranks for slot in rank.letters + rank.mail):
            if slot.value is not VACANT:
                raise Fault("not-vacant", f"{slot} is not vacant after the last call.")

    def _launch(self, rank: int, number: int) -> None:
        call, own = self.scenario.calls[rank][number], self.ranks[rank]
        stream = Actor(self.history, f"the stream of rank {rank}", number, self.pasts[rank])
        own.input = own.output = cells(f"{own.name} tensor", call.part(rank, self.world - 1).start + call.size)
        for cell in own.input:
            stream.store(cell, ((number, rank, cell.index),))
        if call.kernel not in (*ALGORITHMS, "broadcast"):
            own.output = cells(f"{own.name} output", len(result(call, number, rank, self.world)))
        own.overflows, own.spoiled, self.running[rank], self.pasts[rank] = frozenset(), False, call.blocks, stream.past
        self.doomed_launches |= stream.stretch * (number == self.scenario.doomed)
        for block in range(call.blocks):
            m = self.code.Meeting(self.history, stream.past, self.ranks, rank, block, call, number)
            self.ready.append(((m, getattr(self.code, call.kernel)(m)), None))

    def _turn(self) -> None:
        task, why = self.ready.popleft()
        m, steps = task
        if self.stall and self.stall[0] == m.rank and self.steps[m.rank] >= self.stall[1]:
            self.stalled.append(task)
            return
        try:
            if place := steps.send(why):
                self.asleep.setdefault(place, []).append(task)
            else:
                self.steps[m.rank] += m.call == 0
                self.ready.append((task, None))
        except StopIteration:
            self._end(m)
        while self.history.changed:
            if m.failed:
                raise Fault("wrong-result", f"{m} has failed, and yet signals through {self.history.changed[0]}.")
            for sleeper in self.asleep.pop(self.history.changed.pop(), ()):
                self.ready.append((sleeper, None))

    def _end(self, m: Meeting) -> None:
        m.leave()
        self.pasts[m.rank] |= m.past
        self.running[m.rank] -= 1
        if self.running[m.rank]:
            return
        stream = Actor(self.history, f"the stream of rank {m.rank}", m.call, self.pasts[m.rank])
        values = [stream.retire(cell) for cell in m.own.output]
        for cell in m.own.input if m.own.input is not m.own.output else ():
            stream.retire(cell)
        self._judge(m, values)
        self.pasts[m.rank] = stream.past
        if m.call + 1 < len(self.scenario.calls[m.rank]):
            self._launch(m.rank, m.call + 1)

    def _judge(self, m: Meeting, values: list[tuple]) -> None:
        doomed = self.scenario.doomed is not None and m.call >= self.scenario.doomed
        who, expected = f"Call {m.call} of rank {m.rank}", result(m.a, m.call, m.rank, self.world)
        if m.own.spoiled:
            if not m.own.alarm:
                raise Fault("no-alarm", f"{who} fails with no alarm to report.")
            if not doomed and not self.scenario.stall:
                raise Fault("false-alarm", f"{who} fails, though every rank made the same call.")
        elif doomed:
            raise Fault("no-alarm", f"{who} ends unspoiled, though the ranks made different calls.")
        elif values != expected:
            i = next(i for i, value in enumerate(values) if value != expected[i])
            raise Fault("wrong-result", f"{who} gives {spelled(values[i])}, not {spelled(expected[i])}.")
        elif m.a.kernel in ALGORITHMS and m.own.overflows != set(expected):
            raise Fault("split-overflow", f"{who} does not report an overflow exactly when one of its sums has one.")

    def _settle(self) -> None:
        """Until every block has ended or stalled. Only a rank that is missing may cost the others a timeout."""
        missing = self.scenario.lacks_a_rank
        self._drain()
        while self.asleep:
            if not self._wake(LOOK) and not (missing and self._wake(TIMEOUT)):
                waits = listed(f"{m} waits on {place}" for place, tasks in self.asleep.items() for m, _ in tasks)
                raise Fault("deadlock", f"Nothing can move{' without a timeout' * (not missing)}: {waits}.")

    def _drain(self) -> None:
        while self.ready:
            self._turn()
        for own in self.ranks:
            own.alarm |= own.told

    def _wake(self, why: str) -> bool:
        """Whether any of the sleepers then gave up."""
        sleepers = [task for tasks in self.asleep.values() for task in tasks]
        self.asleep.clear()
        self.ready.extend((task, why) for task in sleepers)
        self._drain()
        return any(m.failed for m, _ in sleepers)

    def _check_alarms(self, stalled: int | None = None) -> None:
        for rank, own in enumerate(self.ranks):
            if rank != stalled and not own.spoiled and len(self.scenario.calls[rank]) > (self.scenario.doomed or 0):
                raise Fault("no-alarm", f"Rank {rank} ends its last call with no alarm.")
