"""Chooses between the proof and the search, and puts the verdict together."""

from warploom.pipeline.checker.describe import Describer, counted
from warploom.pipeline.checker.diagnosis import FIXES, Diagnoser, diagnose_unmade
from warploom.pipeline.checker.machine import Failure, Machine
from warploom.pipeline.checker.program import Program
from warploom.pipeline.checker.proof import suspect_schedules
from warploom.pipeline.checker.search import Search, search
from warploom.pipeline.checker.verdict import Verdict
from warploom.pipeline.protocol import Protocol

LIMIT = 200_000  # keeps the states of the largest cluster under a GiB
# A shorter counterexample is worth about a second. A step costs in proportion to the state's size.
_SHORTENING_STEPS, _SHORTENING_WORK = 50_000, 4_000_000


def _bounds(protocol: Protocol) -> str:
    actions = sum(len(role.actions) for role in protocol.roles)
    size = f"{counted(protocol.blocks, 'block')}, {counted(len(protocol.roles), 'role')}, {counted(actions, 'action')}"
    return f"{protocol.bounds} ({size})" if protocol.bounds else size


def _prove(program: Program, limit: int) -> Search:
    if not (suspects := suspect_schedules(program)):
        return Search(None, 0)
    machine = Machine(program)
    for schedule in suspects:
        if failure := machine.replay(schedule):
            return Search(failure, 0)
    return search(machine, limit)  # a suspicion that the exact rules do not confirm decides nothing


def _shorten(machine: Machine, failure: Failure, limit: int) -> tuple[Failure, bool]:
    if not failure.schedule:
        return failure, True
    size = sum(map(len, machine.start))
    found = search(machine, min(limit, _SHORTENING_STEPS, _SHORTENING_WORK // size), len(failure.schedule) - 1)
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
    if unmade := diagnose_unmade(protocol):
        return Verdict(name, bounds, unmade.kind, unmade.cause, FIXES[unmade.kind])

    program = Program(protocol)
    found = search(Machine(program), limit) if exhaustive else _prove(program, limit)
    if found.cut_off:
        cause = f"The search stopped at its limit of {counted(limit, 'step')}, in {counted(found.states, 'state')}."
        return Verdict(name, bounds, "cut-off", f"{cause} Nothing is proved.", FIXES["cut-off"])
    if not found.failure:
        return Verdict(name, bounds)

    machine, describe = Machine(program), Describer(program)
    failure, shortest = (found.failure, True) if exhaustive else _shorten(machine, found.failure, limit)
    kind, cause = Diagnoser(machine, failure).diagnose()
    trace = describe.trace(machine, failure.schedule)
    return Verdict(name, bounds, kind, cause, FIXES[kind], trace, shortest, describe.folded(failure.schedule, trace))


def has_fault(protocol: Protocol) -> bool:
    """Whether a schedule was found that breaks a rule; quicker than a verdict. Every barrier must have been made."""
    return _prove(Program(protocol), LIMIT).failure is not None
