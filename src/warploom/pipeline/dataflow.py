"""The dependencies in a declaration: which buffers share stages, their producers and consumers, and in which loop."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from warploom.pipeline.declare import KEEPS, LOADS, READS, SENDS, Buffer, Loop, Role, Steps, Tiles, Use

T = TypeVar("T")


class Placed(NamedTuple):
    """A use, and where it stands in the pipeline."""

    use: Use
    phase: int
    loops: tuple[Loop, ...]  # around it, outermost first

    @property
    def in_steps(self) -> bool:
        return bool(self.loops) and isinstance(self.loops[-1], Steps)


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def walk(item: Use | Loop, phase: int = 0, loops: tuple[Loop, ...] = ()) -> Iterator[Placed]:
    if isinstance(item, Use):
        yield Placed(item, phase, loops)
    else:
        for inner in item._body:
            yield from walk(inner, phase, (*loops, item))


def _users(buffers: list[Buffer], uses: list[Placed]) -> tuple[list[Placed], list[Placed]]:
    """The producers and the consumers of any of the buffers."""
    users = [placed for placed in uses if any(buffer in placed.use.buffers for buffer in buffers)]
    return [p for p in users if p.use.kind != READS], [p for p in users if p.use.kind == READS]


class Channel:
    """A multistage buffer: Buffers that are filled in one loop and read by the same uses share stages and barriers.

    A buffer that a role keeps is a channel of one stage with no consumer.
    """

    def __init__(self, buffers: list[Buffer], uses: list[Placed]) -> None:
        self.buffers, self.name = buffers, "+".join(buffer.name for buffer in buffers)
        self.producers, self.consumers = producers, consumers = _users(buffers, uses)
        self.loops = producers[0].loops if consumers else ()
        self.every_step = bool(consumers) and producers[0].in_steps
        self.sent = producers[0].use.kind == SENDS
        phases = [placed.phase for placed in producers + consumers]
        self.lifetime = range(min(phases), max(phases) + 1)
        # Once these roles have finished with the channel, nothing touches its memory.
        self.last_users = unique(placed.use.role for placed in consumers or producers)
        # A consumer holds a stage for each unfinished group or late read, and needs one more to go on.
        self.min_stages = 1 + max((p.use.in_flight + p.use.late for p in consumers if p.loops == self.loops), default=0)

        self.peers = next((placed.use.peers for placed in producers if placed.use.peers), None)
        if any(placed.use.peers not in (None, self.peers) for placed in producers):
            raise ValueError(f"{self.name} are read together, so the same peers must share them")
        # A waiting team could be overtaken by consumers in a block whose own team has already filled the stage.
        if self.peers and (teams := [placed.use.role for placed in producers if placed.use.role.teams > 1]):
            raise ValueError(
                f"{self.name} are read together and {self.peers.name} share some of them, "
                f"so {teams[0].name}, which has teams, cannot fill any"
            )
        self.fixed_stages = next((buffer.stages for buffer in buffers if buffer.stages), None)
        if any(buffer.stages not in (None, self.fixed_stages) for buffer in buffers):
            raise ValueError(f"{self.name} are read together, so they must have the same number of stages")

    def roles(self, *kinds: str) -> list[Role]:
        return unique(placed.use.role for placed in self.producers + self.consumers if placed.use.kind in kinds)

    def fills(self, buffer: Buffer) -> list[Use]:
        return [placed.use for placed in self.producers if buffer in placed.use.buffers]

    def loaded_bytes(self, role: Role) -> int:
        return sum(b.nbytes for b in self.buffers for use in self.fills(b) if (use.kind, use.role) == (LOADS, role))


def _check_buffer(buffer: Buffer, producers: list[Placed], consumers: list[Placed], order: list[Placed]) -> None:
    name, kinds = buffer.name, {placed.use.kind for placed in producers}
    if not producers:
        raise ValueError(f"{consumers[0].use.role.name} reads {name}, but nothing fills it")
    if KEEPS in kinds:
        if consumers or len(kinds) > 1 or len(unique(placed.use.role for placed in producers)) > 1:
            raise ValueError(f"{name} is kept by a role, so nothing else may use it")
        if (buffer.stages or 1) > 1:
            raise ValueError(f"{name} is kept by a role, so it cannot have {buffer.stages} stages; make it larger")
        return
    if not consumers:
        raise ValueError(f"nothing reads {name}; if only {producers[0].use.role.name} uses it, say that it keeps it")
    if len(producers) > 1 and (kinds & {LOADS, SENDS} or len(unique(p.use.role for p in producers)) < len(producers)):
        raise ValueError(f"{name} is filled twice; only different roles' `writes` may share a buffer")
    loops = producers[0].loops
    if any(placed.loops != loops for placed in producers):
        raise ValueError(f"{name} is filled in two different loops")
    if SENDS in kinds and loops:
        raise ValueError(f"{name} is sent inside a loop, but a buffer can be sent only once in a kernel")
    if not loops and (buffer.stages or 1) > 1:
        raise ValueError(f"{name} is filled once, so it cannot have {buffer.stages} stages")
    for consumer in consumers:
        reads = f"{consumer.use.role.name} reads {name}"
        if order.index(consumer) < order.index(producers[-1]):
            raise ValueError(f"{reads} before {producers[-1].use.role.name} has filled it")
        if consumer.loops[: len(loops)] != loops:
            raise ValueError(f"{reads} outside the loop that fills it")


def _check_teams(role: Role, uses: list[Placed]) -> None:
    shared = [placed for placed in uses if placed.use.role == role]
    outermost = unique(placed.loops[:1] for placed in shared)
    if len(outermost) > 1 or not all(loops and isinstance(loops[0], Tiles) for loops in outermost):
        raise ValueError(f"{role.name}'s teams take tiles in turn, so all that it does must be in one Tiles loop")
    if all(placed.use.kind == KEEPS for placed in shared):
        raise ValueError(f"{role.name} has teams, but shares no buffer that they could take turns at")
    if any(placed.use.peers for placed in shared):
        raise ValueError(f"{role.name} has teams, and so cannot load buffers that peers share")


def _check_late_reads(role: Role, uses: list[Placed]) -> None:
    """The one order of events that lower.py models."""
    reads = [placed for placed in uses if placed.use.role == role and placed.use.kind == READS]
    if not any(placed.use.late for placed in reads):
        return
    stepped = [placed for placed in reads if placed.in_steps]
    if [placed.use.late for placed in stepped] != [False, True] or stepped[0].loops != stepped[1].loops:
        raise ValueError(f"{role.name} reads late, so it needs one Steps loop with one read and then one late read")
    if role.teams > 1 or any(placed.use.in_flight for placed in reads):
        raise ValueError(f"{role.name} reads late, so it can have neither teams nor in_flight")
    for late in (placed for placed in reads if placed.use.late):
        filled = [p for p in uses if p.use.kind != READS and set(p.use.buffers) & set(late.use.buffers)]
        after = [p for p in reads[reads.index(late) + 1 :] if set(p.use.buffers) & set(late.use.buffers)]
        inside = late.loops[:1] == stepped[1].loops[:1] and reads.index(late) >= reads.index(stepped[1])
        if after or not inside or any(placed.loops != late.loops for placed in filled):
            raise ValueError(
                f"{role.name}'s late read of {late.use.buffers[0].name} must be its last of it, in the loop that "
                "fills it, and in or after its Steps"
            )


class Dataflow:
    def __init__(self, name: str, phases: tuple[Use | Loop, ...]) -> None:
        self.name, self.phases = name, phases
        self.uses = [placed for phase, item in enumerate(phases) for placed in walk(item, phase)]
        self.roles = unique(placed.use.role for placed in self.uses)
        self.peers = unique(placed.use.peers for placed in self.uses if placed.use.peers)
        self.buffers = unique(buffer for placed in self.uses for buffer in placed.use.buffers)
        names = [*(r.name for r in self.roles), *(p.name for p in self.peers), *(b.name for b in self.buffers)]
        self.names = set(names)
        if twice := [each for each in names if names.count(each) > 1]:
            raise ValueError(f"two different things are named {twice[0]}")
        if len(unique(placed.use for placed in self.uses)) < len(self.uses):
            raise ValueError("one loop or use stands in the pipeline twice; make a new one for each place")
        for role in self.roles:
            if role.teams > 1:
                _check_teams(role, self.uses)
            _check_late_reads(role, self.uses)
            if role.beside and (role.beside not in self.roles or role.registers > role.beside.registers):
                raise ValueError(
                    f"{role.name} is beside {role.beside.name}, which must be in the pipeline, with as many registers"
                )
        groups: dict[object, list[Buffer]] = {}
        for buffer in self.buffers:
            producers, consumers = _users([buffer], self.uses)
            _check_buffer(buffer, producers, consumers, self.uses)
            alone = not consumers or producers[0].use.kind == SENDS
            groups.setdefault(buffer if alone else (producers[0].loops, *consumers), []).append(buffer)
        self.channels = [Channel(buffers, self.uses) for buffers in groups.values()]
        self.channel_of = {buffer: channel for channel in self.channels for buffer in channel.buffers}
