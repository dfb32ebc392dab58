"""Runs a scenario once, and judges it.

Until an abort, the rules of `memory` make this run stand for all. A wait times out only when nothing else can move,
which is the same state in every schedule. A block that has failed signals no more, so to notice an abort early can
only poison more results. Here it arrives last, and so every result that any schedule leaves unpoisoned is judged.
What a stalled rank does once it resumes is the exception: that is run in one order only.
"""

from collections import defaultdict, deque
from types import ModuleType
from typing import NamedTuple

from warploom.comm.call import ALGORITHMS
from warploom.comm.protocols import kernels
from warploom.comm.protocols.kernels import POLL, TIMEOUT, BlockComm
from warploom.comm.protocols.memory import SENTINEL, Actor, Cell, Fault, Flag, History, Steps, cells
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


Task = tuple[BlockComm, Steps]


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
            self._check_aborts(self.stall[0])
            self.ready.extend((task, None) for task in self.stalled)
            self.stall = None
            self._settle()
        if self.scenario.stall or self.scenario.doomed is not None:
            self._check_aborts()
            if not self.scenario.lacks_a_rank and self.doomed_launches & ~self.history.first_abort:
                raise Fault("false-alarm", "The abort can reach a rank that is still in an earlier call.")
            return
        self.history.check_waits()
        for slot in (slot for rank in self.ranks for slot in rank.messages + rank.lamport):
            if slot.value is not SENTINEL:
                raise Fault("not-vacant", f"{slot} has not been cleared after the last call.")

    def _launch(self, rank: int, number: int) -> None:
        call, own = self.scenario.calls[rank][number], self.ranks[rank]
        stream = Actor(self.history, f"the stream of rank {rank}", number, self.pasts[rank])
        own.input = own.output = cells(f"{own.name} tensor", call.part(rank, self.world - 1).start + call.size)
        for cell in own.input:
            stream.store(cell, ((number, rank, cell.index),))
        if call.kernel not in (*ALGORITHMS, "broadcast"):
            own.output = cells(f"{own.name} output", len(result(call, number, rank, self.world)))
        own.overflows, own.poisoned, self.running[rank], self.pasts[rank] = frozenset(), False, call.blocks, stream.past
        self.doomed_launches |= stream.stretch * (number == self.scenario.doomed)
        for block in range(call.blocks):
            comm = self.code.BlockComm(self.history, stream.past, self.ranks, rank, block, call, number)
            self.ready.append(((comm, getattr(self.code, call.kernel)(comm)), None))

    def _turn(self) -> None:
        task, why = self.ready.popleft()
        comm, steps = task
        if self.stall and self.stall[0] == comm.rank and self.steps[comm.rank] >= self.stall[1]:
            self.stalled.append(task)
            return
        try:
            if place := steps.send(why):
                self.asleep.setdefault(place, []).append(task)
            else:
                self.steps[comm.rank] += comm.call == 0
                self.ready.append((task, None))
        except StopIteration:
            self._end(comm)
        while self.history.changed:
            if comm.failed:
                raise Fault("wrong-result", f"{comm} has failed, and yet signals through {self.history.changed[0]}.")
            for sleeper in self.asleep.pop(self.history.changed.pop(), ()):
                self.ready.append((sleeper, None))

    def _end(self, comm: BlockComm) -> None:
        comm.finish()
        self.pasts[comm.rank] |= comm.past
        self.running[comm.rank] -= 1
        if self.running[comm.rank]:
            return
        stream = Actor(self.history, f"the stream of rank {comm.rank}", comm.call, self.pasts[comm.rank])
        values = [stream.retire(cell) for cell in comm.own.output]
        for cell in comm.own.input if comm.own.input is not comm.own.output else ():
            stream.retire(cell)
        self._judge(comm, values)
        self.pasts[comm.rank] = stream.past
        if comm.call + 1 < len(self.scenario.calls[comm.rank]):
            self._launch(comm.rank, comm.call + 1)

    def _judge(self, comm: BlockComm, values: list[tuple]) -> None:
        doomed = self.scenario.doomed is not None and comm.call >= self.scenario.doomed
        who, expected = f"Call {comm.call} of rank {comm.rank}", result(comm.a, comm.call, comm.rank, self.world)
        if comm.own.poisoned:
            if not comm.own.aborted:
                raise Fault("no-alarm", f"{who} fails with no abort to report.")
            if not doomed and not self.scenario.stall:
                raise Fault("false-alarm", f"{who} fails, though every rank made the same call.")
        elif doomed:
            raise Fault("no-alarm", f"{who} ends unpoisoned, though the ranks made different calls.")
        elif values != expected:
            i = next(i for i, value in enumerate(values) if value != expected[i])
            raise Fault("wrong-result", f"{who} gives {spelled(values[i])}, not {spelled(expected[i])}.")
        elif comm.a.kernel in ALGORITHMS and comm.own.overflows != set(expected):
            raise Fault("split-overflow", f"{who} does not report an overflow exactly when one of its sums has one.")

    def _settle(self) -> None:
        """Until every block has ended or stalled. Only a rank that is missing may cost the others a timeout."""
        missing = self.scenario.lacks_a_rank
        self._drain()
        while self.asleep:
            if not self._wake(POLL) and not (missing and self._wake(TIMEOUT)):
                waits = listed(f"{comm} waits on {place}" for place, tasks in self.asleep.items() for comm, _ in tasks)
                raise Fault("deadlock", f"Nothing can move{' without a timeout' * (not missing)}: {waits}.")

    def _drain(self) -> None:
        while self.ready:
            self._turn()
        for own in self.ranks:
            own.aborted |= own.abort_pending

    def _wake(self, why: str) -> bool:
        """Whether any of the sleepers then gave up."""
        sleepers = [task for tasks in self.asleep.values() for task in tasks]
        self.asleep.clear()
        self.ready.extend((task, why) for task in sleepers)
        self._drain()
        return any(comm.failed for comm, _ in sleepers)

    def _check_aborts(self, stalled: int | None = None) -> None:
        for rank, own in enumerate(self.ranks):
            if rank != stalled and not own.poisoned and len(self.scenario.calls[rank]) > (self.scenario.doomed or 0):
                raise Fault("no-alarm", f"Rank {rank} ends its last call with no abort.")
