"""Events, barriers and whole schedules in plain words."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress

from warploom.pipeline.checker.machine import Machine, Phase, State, Violation
from warploom.pipeline.protocol import Role

_MAX_SHOWN_STEPS, _LAST_STEPS = 30, 16  # of a trace that is shown whole, and that are shown of a longer one


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: Iterable[object], most: int = 4) -> str:
    names = list(dict.fromkeys(map(str, items)))
    if len(names) > most:
        names[most - 1 :] = [f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def role_name(role: Role, blocks: int) -> str:
    return role.name if blocks == 1 else f"{role.name} of block {role.block}"


def lacks(phase: Phase) -> str:
    """What keeps a phase from ending."""
    missing = [counted(phase.pending, "arrival")] * bool(phase.pending)
    missing += [counted(phase.nbytes, "byte")] * (phase.nbytes > 0)
    parts = [f"lacks {listed(missing)}"] * bool(missing)
    return " and ".join(parts + [f"has {counted(-phase.nbytes, 'byte')} more than expected"] * (phase.nbytes < 0))


class Describer:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.program, self.events = machine, machine.program, machine.events

    def who(self, at: int) -> str:
        return role_name(self.program.roles[self.events[at].role], self.program.protocol.blocks)

    def barrier(self, at: int) -> str:
        event = self.events[at]
        return f"{event.action.barrier}{self._where(at, event.block)}"

    def cell(self, at: int, cell: int) -> str:
        slot, block = self.program.cells[cell]
        return f"{slot}{self._where(at, block)}"

    def datum(self, at: int, cell: int, step: Hashable) -> str:
        return f"step {step} {'into' if self.events[at].kind == 'write' else 'from'} {self.cell(at, cell)}"

    def _where(self, at: int, block: int) -> str:
        return "" if block == self.program.roles[self.events[at].role].block else f" in block {block}"

    def event(self, at: int) -> str:
        event, who = self.events[at], self.who(at)
        match event.kind:
            case "wait":
                return f"{who} passes its wait on {self.barrier(at)}, parity {event.value}"
            case "arrive":
                return f"{who} arrives on {self.barrier(at)}" + f", {event.value} times" * (event.value > 1)
            case "expect":
                return f"{who} arrives on {self.barrier(at)} and expects {counted(event.value, 'byte')}"
            case "copy":
                (slot, step), blocks = event.action.data[0], event.action.blocks
                where = f" in blocks {listed(blocks, 8)}" if len(blocks) > 1 else self._where(at, event.block)
                return f"{who} starts a copy of step {step} into {slot}{where}"
            case "land":
                (cell, step), nbytes = event.data[0], counted(event.value, "byte")
                landed = f"the copy of step {step} by {who} lands in {self.cell(at, cell)}"
                return f"{landed} and counts {nbytes} on {event.action.barrier}"
            case "mma_wait":
                return f"{who} waits for all {f'but {event.value} of ' * bool(event.value)}its wgmma groups"
        data = listed(self.datum(at, cell, step) for cell, step in event.data) or "nothing"
        return f"{who} {'starts a wgmma group that reads' if event.kind == 'mma' else f'{event.kind}s'} {data}"

    def trace(self, schedule: Sequence[int]) -> tuple[str, ...]:
        lines, state = [], self.machine.start
        for at in schedule:
            line = self.event(at)
            with suppress(Violation):  # in the last step, whose effect the diagnosis tells
                before, state = state, self.machine.step(state, at)
                line += self._effects(before, state, at)
            lines.append(line)
        return tuple(lines)

    def _effects(self, before: State, after: State, at: int) -> str:
        event, effects = self.events[at], ""
        if event.barrier >= 0 and (parity := before.phases[event.barrier].parity) != after.phases[event.barrier].parity:
            effects = f", which ends its phase of parity {parity}"
        block = self.program.roles[event.role].block
        if event.kind != "land" and self.machine.has_exited(after, block):
            effects += f"; block {block} exits"
        return effects

    def folded(self, schedule: Sequence[int], trace: Sequence[str]) -> tuple[str, ...]:
        """Numbered lines. The start of a long trace becomes one line, which says how far each group has come."""
        skipped = len(trace) - _LAST_STEPS if len(trace) > _MAX_SHOWN_STEPS else 0
        width = len(str(len(trace)))
        lines = [f"{number:>{width}}. {line}" for number, line in enumerate(trace[skipped:], skipped + 1)]
        if skipped:
            events = (self.events[at] for at in schedule[:skipped])
            counts = Counter(None if e.kind == "land" else self.program.roles[e.role].group for e in events)
            parts = [f"{counted(n, 'action')} of {who}" if who else counted(n, "landing") for who, n in counts.items()]
            lines.insert(0, f"(steps 1 to {skipped} folded: {listed(parts, 6)})")
        return tuple(lines)
