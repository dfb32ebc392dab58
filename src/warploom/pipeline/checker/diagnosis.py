"""From a broken rule to its kind, its cause in words, and how to fix it."""

from collections import defaultdict

from warploom.pipeline.checker.describe import Describer, counted, lacks, listed, role_name
from warploom.pipeline.checker.machine import Failure, Machine
from warploom.pipeline.checker.program import WRITES
from warploom.pipeline.protocol import MAX_BYTES, Protocol

Diagnosis = tuple[str, str]  # a fault's kind and its cause
_SIGNALS = ("arrive", "expect", "land")
FIXES = {
    "unmade-barrier": "Make every barrier that is used. A buffer of S stages needs S full and S empty barriers, "
    "and step k uses stage k mod S.",
    "fresh-parity": "On a new barrier parity 0 blocks and parity 1 passes at once. The side that goes first, usually "
    "the producer, must start with parity 1.",
    "self-wait": "Each side waits on the barrier that the other signals: the producer waits on empty and signals "
    "full, and the consumer waits on full and signals empty.",
    "deadlock": "Compare each barrier's arrival count and expected bytes with what one phase receives, and each "
    "wait's parity with its phase.",
    "early-read": "Before reading, wait on the barrier that the writer signals, with this lap's parity. Its phase "
    "must count every writer and every byte.",
    "wrong-step": "Make the reader and the writer agree on the slot and on the step's name.",
    "overwrite": "The writer must first wait for a phase that counts every reader, and a reader may arrive only after "
    "its last read and its mma_wait. Two writers of different parts need a buffer each.",
    "lapped-phase": "One parity bit cannot tell phases two apart, so every waiter must pass before the next phase can "
    "end. Look for a wrong parity, a missing wait, an early arrival, or too low a count of arrivals or bytes.",
    "extra-arrival": "Make the barrier's arrival count equal to the arrivals of one phase. An expect is one of them.",
    "byte-range": "Spread the copies over more phases or more barriers.",
    "early-exit": "Before it ends, some role of the block must wait for all that is still to come: the last phase of "
    "each barrier that a peer or a copy signals, and its own wgmma groups.",
    "cut-off": "Raise limit, or check a smaller protocol.",
}


def unmade_barriers(protocol: Protocol) -> str | None:
    """Which are used but were never made, if any. Such a protocol cannot become a Program."""
    known = {slot for barrier in protocol.barriers.values() for slot in barrier}
    uses = [(role, a.barrier) for role in protocol.roles for a in role.actions if a.barrier and a.barrier not in known]
    if not uses:
        return None
    slots = sorted({slot for _, slot in uses})
    made = [
        f"{name} has {counted(protocol.barriers[name].slots, 'slot')}"
        if name in protocol.barriers
        else f"this protocol has no barrier called {name}"
        for name, _ in slots
    ]
    users = listed(role_name(role, protocol.blocks) for role, _ in uses)
    were = "is used but was" if len(slots) == 1 else "are used but were"
    return f"{listed(slots)} {were} never made: {listed(made)}. Used by {users}."


class Diagnoser:
    def __init__(self, machine: Machine, failure: Failure) -> None:
        self.program, self.events, self.describe = machine.program, machine.events, Describer(machine)
        self.violation, self.state = failure.violation, failure.state
        self.waiting = machine.next_actions(self.state)
        self.signals: dict[int, list[int]] = defaultdict(list)  # on each barrier
        self.first_waits: dict[int, dict[int, int]] = defaultdict(dict)  # of each role on each barrier
        for at, event in enumerate(self.events):
            if event.kind == "wait":
                self.first_waits[event.barrier].setdefault(event.role, at)
            elif event.kind in _SIGNALS:
                self.signals[event.barrier].append(at)

    def diagnose(self) -> Diagnosis:
        """A mistake in the wiring explains more than the rule that it happens to break first."""
        return self._self_wait() or self._fresh_parity() or self._symptom()

    def _self_wait(self) -> Diagnosis | None:
        # To wait on one's own barrier is in order after starting a copy, and in a barrier that all roles join.
        closed = [barrier for barrier in self.first_waits if self._signallers_wait_first(barrier)]
        unawaited = self._unawaited_roles()
        causes: dict[str, str] = {}  # one for each array
        for barrier in closed:
            waits = [self.first_waits[barrier][self.events[at].role] for at in self.signals[barrier]]
            roles = {self.events[at].role for at in waits}
            if all(self.events[at].value == 0 for at in waits):
                effect = "so that wait can never pass"
            elif unawaited - roles:
                effect = "so that wait does not hold it back for the other side"
            else:
                continue
            names = listed(map(self.describe.who, waits))
            who = "it signals" if len(roles) == 1 else "they signal"
            cause = f"{self.describe.barrier(waits[0])} is waited on by {names}, but only {who} it, {effect}."
            causes.setdefault(self.program.barriers[barrier][0].name, cause)
        return ("self-wait", " ".join(causes.values())) if causes else None

    def _signallers_wait_first(self, barrier: int) -> bool:
        waits = self.first_waits[barrier]
        signals = [self.program.copy_of.get(at, at) for at in self.signals.get(barrier, ())]
        return bool(signals) and all(waits.get(self.events[at].role, at) < at for at in signals)

    def _unawaited_roles(self) -> set[int]:
        """Those that signal an array of barriers on which nobody else waits."""
        signallers: dict[str, set[int]] = defaultdict(set)
        awaited = set()
        for barrier, signals in self.signals.items():
            name, roles = self.program.barriers[barrier][0].name, {self.events[at].role for at in signals}
            signallers[name] |= roles
            if self.first_waits.get(barrier, {}).keys() - roles:
                awaited.add(name)
        return {role for name, roles in signallers.items() if name not in awaited for role in roles}

    def _fresh_parity(self) -> Diagnosis | None:
        """Roles in a cycle, each at its first wait on a barrier that nothing has signalled and that the next would."""
        if self.violation.rule != "stuck":
            return None
        cycle = {
            event.role: at
            for at in self.waiting
            if self.first_waits[(event := self.events[at]).barrier][event.role] == at
            and not any(map(self._has_run, self.signals[event.barrier]))
        }
        signallers = {
            role: {self.events[each].role for each in self.signals[self.events[at].barrier]}
            for role, at in cycle.items()
        }
        while outside := [role for role in cycle if not signallers[role] & cycle.keys()]:
            cycle = {role: at for role, at in cycle.items() if role not in outside}
        if not cycle:
            return None
        waits = listed(f"{self._group(at)} on {self.describe.barrier(at)}" for at in cycle.values())
        cause = f"Each side starts by waiting on parity 0 of a new barrier that another would signal later: {waits}."
        return "fresh-parity", cause

    def _has_run(self, at: int) -> bool:
        return self.program.copy_of.get(at, at) < self.state.pcs[self.events[at].role]

    def _group(self, at: int) -> str:
        return self.program.roles[self.events[at].role].group

    def _symptom(self) -> Diagnosis:
        rule, at, other, describe = self.violation.rule, self.violation.at, self.violation.other, self.describe
        if rule == "stuck":
            return "deadlock", self._deadlock()
        event, what = self.events[at], describe.event(at)
        what = what[0].upper() + what[1:] if event.kind == "land" else what
        match rule:
            case "exited":
                return "early-exit", f"{what}, but block {event.block} has already exited."
            case "unfinished":
                return "early-exit", f"{describe.who(at)} ends while a wgmma group of its own is unfinished."
            case "underflow":
                phase = self.state.phases[event.barrier]
                return "extra-arrival", f"{what}, but that phase only {lacks(phase)}."
            case "bytes":
                return "byte-range", f"{what}, which takes the count of bytes beyond ±{MAX_BYTES:,}."
            case "unseen":
                return "lapped-phase", f"{what}, in a new phase, before anyone has seen the last one end."
            case "missed":
                assert other is not None
                missed = f"{describe.who(other)} is at its wait on parity {self.events[other].value}"
                cause = f"{what}, which ends the phase while {missed}. That wait would have passed, and now blocks."
                return "lapped-phase", cause
        return self._bad_access(what)

    def _deadlock(self) -> str:
        stuck: dict[int, list[int]] = defaultdict(list)
        for at in self.waiting:
            stuck[self.events[at].barrier].append(at)
        lines = []
        for barrier, waits in stuck.items():
            who = f"{listed(map(self.describe.who, waits), 3)} wait{'s' * (len(waits) == 1)}"
            phase = self.state.phases[barrier]
            line = f"{who} on {self.describe.barrier(waits[0])}, whose phase of parity {phase.parity} {lacks(phase)}"
            lines.append(line + "; nothing is left to signal it" * all(map(self._has_run, self.signals[barrier])))
        more = [f"and so on, at {counted(len(lines) - 6, 'more barrier')}"] * (len(lines) > 6)
        return "\n  ".join(["No role can go on, and no copy is in flight:", *lines[:6], *more])

    def _bad_access(self, what: str) -> Diagnosis:
        at, other, cell = self.violation.at, self.violation.other, self.violation.cell
        if other is None:
            cause = f"{what}, but nothing has been written to {self.describe.cell(at, cell)}."
        elif self.violation.rule == "stale":
            cause = f"{what}, but the last write to those bytes was this: {self.describe.event(other)}."
        elif self.events[other].kind == "land":
            (theirs, step), who = self.events[other].data[0], self.describe.who(other)
            copy = f"the copy of step {step} by {who} into {self.describe.cell(at, theirs)}"
            cause = f"{what}, while {copy} is in flight."
        elif self._has_run(other):
            cause = f"{what}, while this is unfinished: {self.describe.event(other)}."
        else:
            cause = f"{what}, and nothing orders that with this: {self.describe.event(other)}."

        reader = next((each for each in (at, other) if each is not None and self.events[each].kind not in WRITES), None)
        if reader is None:
            return "overwrite", cause
        data = self.events[reader].data
        wanted = next(d for d in data if (d[0] == cell if reader == at else self.program.share_bytes(cell, d[0])))
        writes = [each for each, e in enumerate(self.events) if e.kind in ("write", "land") and wanted in e.data]
        if not writes:
            return "wrong-step", f"{cause} No role ever writes step {wanted[1]} to the slot that is read."
        landed = any(map(self._has_run, writes)) and self.state.in_flight.isdisjoint(writes)
        return "overwrite" if landed else "early-read", cause
