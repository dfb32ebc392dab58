"""`check`: the proof, or else the search, and the verdict."""

from dataclasses import dataclass, field
from typing import Any

from warploom.pipeline.checker.describe import Describer, counted
from warploom.pipeline.checker.diagnosis import FIXES, Diagnoser, unmade_barriers
from warploom.pipeline.checker.machine import Failure, Machine, Search
from warploom.pipeline.checker.program import Program
from warploom.pipeline.checker.proof import suspect_schedules
from warploom.pipeline.protocol import Protocol

LIMIT = 200_000  # keeps the states of the largest cluster under a GiB
# A shorter counterexample is worth about a second. A step costs in proportion to the state's size.
_SHORTENING_STEPS, _SHORTENING_WORK = 50_000, 4_000_000


@dataclass(frozen=True)
class Verdict:
    """True only if every interleaving within `bounds` was covered and none has a fault. A pipeline's `fault` is:

    deadlock, or its special cases fresh-parity (each side first waits on parity 0) and self-wait;
    early-read, wrong-step (nothing ever writes that step there) or overwrite (before a read or write has ended);
    lapped-phase (a phase ends unseen), extra-arrival, byte-range (a transaction count overflows) or unmade-barrier;
    early-exit (while a peer or a copy still needs the block); or cut-off (the search reached its limit).
    """

    name: str
    bounds: str
    fault: str | None = None  # a short kind, such as "deadlock"
    cause: str = ""
    mend: str = ""
    trace: tuple[str, ...] = ()  # every step of a schedule that reaches the fault
    shortest: bool = False  # no schedule reaches any fault in fewer steps
    _shown: tuple[str, ...] = field(default=(), repr=False)  # the trace, numbered and folded

    @property
    def ok(self) -> bool:
        return self.fault is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"{self.name}: no fault in any interleaving.\nBounds: {self.bounds}."
        lines = [f"{self.name}: {self.fault}", self.cause]
        if self.trace:
            lines.append(
                "The shortest trace to any fault:"
                if self.shortest
                else "A trace of just what leads up to this fault (too large a protocol to rule out a shorter one):"
            )
            lines += [f"  {line}" for line in self._shown]
        return "\n".join([*lines, f"To mend: {self.mend}", f"Bounds: {self.bounds}."])

    def as_dict(self) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in ("name", "ok", "fault", "cause", "mend", "bounds", "shortest")}
        return {**plain, "trace": list(self.trace)}


def _bounds(protocol: Protocol) -> str:
    actions = sum(len(role.actions) for role in protocol.roles)
    size = f"{counted(protocol.blocks, 'block')}, {counted(len(protocol.roles), 'role')}, {counted(actions, 'action')}"
    return f"{protocol.bounds} ({size})" if protocol.bounds else size


def prove(machine: Machine, limit: int = LIMIT) -> Search:
    suspects = suspect_schedules(machine.program)
    for schedule in suspects:
        if failure := machine.replay(schedule):
            return Search(failure)
    return machine.search(limit) if suspects else Search()  # a suspicion that no replay confirms decides nothing


def _shorten(machine: Machine, failure: Failure, limit: int) -> tuple[Failure, bool]:
    if not failure.schedule:
        return failure, True
    size = sum(map(len, machine.start))
    found = machine.search(min(limit, _SHORTENING_STEPS, _SHORTENING_WORK // size), len(failure.schedule) - 1)
    return found.failure or failure, not found.cut_off


def check(protocol: Protocol, *, limit: int = LIMIT, exhaustive: bool = False) -> Verdict:
    """Checks every interleaving of the protocol's roles, copies in flight and unfinished wgmma groups.

    It proves them all from the causal order of one. `exhaustive` visits every state instead, which only a small
    protocol allows. `limit` is the most steps that a search may try: one that reaches it has the fault "cut-off".
    """
    if not isinstance(protocol, Protocol):
        raise TypeError(f"protocol must be a Protocol, such as one of plan.protocols(), not {type(protocol).__name__}")
    if not isinstance(limit, int) or limit < 1:
        raise ValueError(f"limit must be a positive whole number, not {limit!r}")
    if not protocol.roles:
        raise ValueError(f"protocol {protocol.name!r} has no roles, so there is nothing to check")
    name, bounds = protocol.name, _bounds(protocol)
    if cause := unmade_barriers(protocol):
        return Verdict(name, bounds, "unmade-barrier", cause, FIXES["unmade-barrier"])

    machine = Machine(Program(protocol))
    found = machine.search(limit) if exhaustive else prove(machine, limit)
    if found.cut_off:
        cause = f"The search stopped at its limit of {counted(limit, 'step')}, in {counted(found.states, 'state')}."
        return Verdict(name, bounds, "cut-off", f"{cause} Nothing is proved.", FIXES["cut-off"])
    if not found.failure:
        return Verdict(name, bounds)

    failure, shortest = (found.failure, True) if exhaustive else _shorten(machine, found.failure, limit)
    kind, cause = Diagnoser(machine, failure).diagnose()
    describe = Describer(machine)
    trace = describe.trace(failure.schedule)
    return Verdict(name, bounds, kind, cause, FIXES[kind], trace, shortest, describe.folded(failure.schedule, trace))
