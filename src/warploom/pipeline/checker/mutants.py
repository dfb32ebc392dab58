"""Plants one bug at a time in a protocol, to show that the checker would find it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from warploom.pipeline.checker.decide import prove
from warploom.pipeline.checker.machine import Machine
from warploom.pipeline.checker.program import Program
from warploom.pipeline.declare import COPY_UNIT
from warploom.pipeline.protocol import MAX_ARRIVALS, MAX_BYTES, Action, Protocol

PARITY, DROPPED, EARLY = "flipped parity", "dropped wait", "early release"
COUNT, BYTES = "count off by one", "wrong byte count"
# A mutant survives only by passing the check, so these say what the check has proved of it.
WHY_HARMLESS = {
    PARITY: "In every interleaving the wait still passes, and no access depends on which phase it sees:",
    COUNT: "No wait or access depends on the arrival or group that makes the difference:",
    DROPPED: "In every interleaving, other waits already order all that this one does:",
    EARLY: "Nothing that the arrival lets happen can clash with what it now comes before:",
    BYTES: "Nothing depends on the end of that phase:",
}
_CHANGES = {
    "wait": [(PARITY, 0), (DROPPED, 0)],
    "mma_wait": [(DROPPED, 0), (COUNT, 1)],
    "arrive": [(COUNT, -1), (COUNT, 1), (EARLY, 0)],
    "expect": [(BYTES, -COPY_UNIT), (BYTES, COPY_UNIT)],
    "copy": [(BYTES, -COPY_UNIT), (BYTES, COPY_UNIT)],
}


class Mutation(NamedTuple):
    """A change to one line of source: it holds at every execution, in every role of the group and in every block."""

    kind: str
    change: int
    action: str  # a kind of action, or "init" for the barrier's own count
    barrier: str
    group: str = ""
    site: str = ""

    def __str__(self) -> str:
        line = f"{self.group}'s " * bool(self.group) + self.action + f" on {self.barrier}" * bool(self.barrier)
        change, site = f" ({self.change:+})" * bool(self.change), f" at {self.site}" * bool(self.site)
        return f"{self.kind}{change}: {line}{site}"

    def hits(self, action: Action) -> bool:
        return _line(action) == (self.action, self.barrier, self.site)


def _line(action: Action) -> tuple[str, str, str]:
    return action.kind, action.barrier.name if action.barrier else "", action.site


def mutations(protocol: Protocol) -> Iterator[Mutation]:
    lines = dict.fromkeys((role.group, *_line(action)) for role in protocol.roles for action in role.actions)
    for name in dict.fromkeys(barrier for _, _, barrier, _ in lines if barrier):
        yield from (Mutation(COUNT, change, "init", name) for change in (-1, 1))
    for group, action, barrier, site in lines:
        yield from (Mutation(kind, change, action, barrier, group, site) for kind, change in _CHANGES.get(action, ()))


def _release_early(actions: list[Action], mutation: Mutation) -> list[Action]:
    """Moves each arrival up to the first wait since that line last ran: to where its step begins."""
    moved: list[Action] = []
    target, waited = 0, False
    for action in actions:
        if mutation.hits(action):
            moved.insert(target, action)
            target, waited = target + 1, False
        else:
            moved.append(action)
            if action.kind == "wait" and not waited:
                target, waited = len(moved), True
    return moved


def _changed(action: Action, mutation: Mutation) -> list[Action]:
    value = action.value ^ 1 if mutation.kind == PARITY else action.value + mutation.change
    if mutation.kind == DROPPED or (action.kind == "arrive" and not value):
        return []
    possible = (action.kind == "copy") <= value <= MAX_BYTES
    return [replace(action, value=value) if possible else action]


def mutate(protocol: Protocol, mutation: Mutation) -> Protocol | None:
    """None if the mutation changes nothing here, or gives a count that `Protocol` itself refuses."""
    mutant = Protocol(f"{protocol.name} with {mutation}", protocol.blocks, protocol.bounds)
    mutant.barriers, mutant.buffers, mutant.overlaps = dict(protocol.barriers), protocol.buffers, protocol.overlaps
    changed = False
    if mutation.action == "init" and (barrier := protocol.barriers.get(mutation.barrier)):
        changed = 1 <= barrier.arrivals + mutation.change <= MAX_ARRIVALS
        mutant.barriers[barrier.name] = replace(barrier, arrivals=barrier.arrivals + mutation.change)
    for role in protocol.roles:
        actions = role.actions
        if role.group == mutation.group:
            if mutation.kind == EARLY:
                actions = _release_early(actions, mutation)
            else:
                actions = [new for old in actions for new in (_changed(old, mutation) if mutation.hits(old) else [old])]
            changed = changed or actions != role.actions
        mutant.role(role.name, role.block, group=role.group).actions = actions
    return mutant if changed else None


def try_mutants(scenarios: Sequence[Protocol]) -> dict[Mutation, bool]:
    """Whether each mutant of one kernel is caught. `scenarios` are its protocols, which must have no fault; a bug is
    in all of them, and is caught if it shows in any."""
    caught: dict[Mutation, bool] = {}
    for protocol in sorted(scenarios, key=lambda each: sum(len(role.actions) for role in each.roles)):
        for mutation in mutations(protocol):
            if not caught.get(mutation) and (mutant := mutate(protocol, mutation)):
                caught[mutation] = prove(Machine(Program(mutant))).failure is not None
    return caught
