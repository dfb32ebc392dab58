"""Memory under release and acquire, with the rules that let one run stand for every interleaving.

Blocks branch only on what their waits return. If

1. any two accesses to a cell, one of them a store, are ordered by happens-before, save a slot's sending and receipt;
2. a slot is received only after it was last cleared, so that the wait can see no other word;
3. a flag's stores are ordered and rise, and a wait gains only the past of the first one that would end it;
4. any later store that the wait could see instead is of the same call, and forgets no overflow;

then, by induction on the first event to differ, every schedule computes the same and has at least this order.

As in the pipelines' proof, a past is an int. It has a bit for each stretch of an actor between two of its fences.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

SENTINEL, JUNK = None, ((),)


class Fault(Exception):
    def __init__(self, kind: str, cause: str) -> None:
        self.kind, self.cause = kind, cause


class Cell:
    """A vector of data, or a slot, which holds SENTINEL until a word is sent to it."""

    __slots__ = ("area", "carried", "cleared", "index", "reads", "retired", "value", "written")

    def __init__(self, area: str, index: int, value: Any) -> None:
        self.area, self.index, self.value, self.retired = area, index, value, False
        self.written = self.reads = self.cleared = self.carried = 0

    def __str__(self) -> str:
        return f"{self.area}[{self.index}]"


def cells(area: str, count: int, value: Any = JUNK) -> list[Cell]:
    return [Cell(area, index, value) for index in range(count)]


class Signal(NamedTuple):
    level: int
    overflows: frozenset  # the bit that is stored beside the count, as all the sums that would set it
    call: int
    stretch: int
    past: int
    carried: int


class Flag:
    def __init__(self, name: str) -> None:
        self.name, self.signals = name, [Signal(0, frozenset(), -1, 0, 0, 0)]

    def __str__(self) -> str:
        return self.name


# An actor yields None after each signal or wait, and a place to sleep until that changes. It is sent why it woke.
Steps = Generator[Cell | Flag | None, str | None, Any]


class History:
    def __init__(self) -> None:
        self.log: list[tuple[Actor, str, object]] = []
        self.actors: list[Actor] = []  # of each stretch
        self.waits: list[tuple[Actor, int, Flag, int]] = []  # each with its stretch, and the signal that ended it
        self.changed: list[Cell | Flag] = []
        self.first_abort = 0  # as a past
        self.broken = False  # a block has failed, after which only results are judged

    def fail(self, kind: str, cause: str) -> None:
        if not self.broken:
            raise Fault(kind, cause)

    def check_waits(self) -> None:
        """Rule 4."""
        for actor, stretch, flag, seen in self.waits:
            for later in flag.signals[seen + 1 :]:
                if later.past & stretch:
                    break
                if later.call != actor.call or not later.overflows >= flag.signals[seen].overflows:
                    self.fail("split-overflow", f"{actor} can miss a store to {flag}, and see a later one's overflow.")


class Actor:
    """A block, or the stream around a kernel. It starts with all its past published, as a kernel's boundary does."""

    def __init__(self, history: History, name: str, call: int, past: int) -> None:
        self.history, self.note, self.name, self.call, self.past = history, history.log.append, name, call, past
        self.fence()

    def __str__(self) -> str:
        return f"{self.name} in call {self.call}"

    def fence(self) -> None:
        self.published, self.stretch = self.past, 1 << len(self.history.actors)
        self.past |= self.stretch
        self.history.actors.append(self)

    def _follow(self, stretches: int, kind: str, verb: str, place: Cell | Flag) -> None:
        if late := stretches & ~self.past:
            other = self.history.actors[late.bit_length() - 1]
            self.history.fail(kind, f"{self} {verb} {place}, but nothing orders that after its use by {other}.")

    def _touch(self, cell: Cell, stretches: int, kind: str, verb: str) -> None:
        if cell.retired:
            self.history.fail("outside-call", f"{self} {verb} {cell}, whose call has ended.")
        self._follow(stretches, kind, verb, cell)

    def load(self, cell: Cell) -> Any:
        self.note((self, "reads", cell))
        if cell.written & ~self.past or cell.retired:
            self._touch(cell, cell.written, "early-read", "reads")
        cell.reads |= self.stretch
        return cell.value

    def store(self, cell: Cell, value: Any, verb: str = "writes", kind: str = "overwrite") -> None:
        self.note((self, verb, cell))
        if (earlier := cell.written | cell.reads) & ~self.past or cell.retired:
            self._touch(cell, earlier, kind, verb)
        cell.value, cell.written, cell.reads = value, self.stretch, 0

    def copy(self, source: list[Cell], target: list[Cell]) -> None:
        for old, new in zip(source, target, strict=False):
            self.store(new, self.load(old))

    def record_abort(self) -> None:
        self.note((self, "sets", "the abort flag"))
        self.history.first_abort, self.history.broken = self.history.first_abort or self.past, True

    def retire(self, cell: Cell) -> Any:
        """Takes a tensor's value after its call. Whatever runs next may write anything there."""
        value = cell.value
        self.store(cell, JUNK, "reuses", "outside-call")
        cell.retired = True
        return value

    def send(self, slot: Cell, word: Any) -> Steps:
        """A relaxed store, which carries only what came before the last fence."""
        if slot.value is not SENTINEL:
            self.history.fail("overwrite", f"{self} sends to {slot}, which has not been cleared.")
        slot.cleared, slot.carried = slot.written, self.published
        self.store(slot, word, "sends to")
        self.history.changed.append(slot)
        yield None

    def receive(self, slot: Cell, acquire: bool) -> Any:
        self.note((self, "receives from", slot))
        self._follow(slot.cleared, "early-read", "polls", slot)
        slot.written = self.stretch  # having seen the word, this actor's own stores there come after it
        self.past |= slot.carried * acquire
        return slot.value

    def signal(self, flag: Flag, count: int, overflows: frozenset = frozenset(), *, release: bool) -> Steps:
        self.note((self, f"stores {count} to", flag))
        self._follow(flag.signals[-1].stretch, "overwrite", "stores to", flag)
        if count <= flag.signals[-1].level:
            self.history.fail("stale-flag", f"{self} stores {count} to {flag}, which had reached that already.")
        stretch, past = self.stretch, self.past
        if release:
            self.fence()
        flag.signals.append(Signal(count, overflows, self.call, stretch, past, self.published))
        self.history.changed.append(flag)
        yield None

    def observe(self, flag: Flag, least: int, acquire: bool) -> frozenset:
        self.note((self, f"finds at least {least} in", flag))
        seen = len(flag.signals) - 1
        while seen and flag.signals[seen - 1].level >= least:
            seen -= 1
        self.history.waits.append((self, self.stretch, flag, seen))
        self.past |= flag.signals[seen].carried * acquire
        return flag.signals[seen].overflows
