"""A protocol written out in full: who waits, signals, copies, reads and writes, in what order, with loops unrolled."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warploom.pipeline.declare import check_count

MAX_ARRIVALS = MAX_BYTES = 2**20 - 1  # an mbarrier's counts have 20 bits, and ptxas does not check them
MAX_BLOCKS = 16


class Slot(NamedTuple):
    """One barrier of an array of barriers, or one slot of a buffer."""

    name: str
    slot: int

    def __str__(self) -> str:
        return f"{self.name}[{self.slot}]"


@dataclass(frozen=True, slots=True)
class Action:
    """What a role does next. Two actions are equal if all but their `site` is.

    kind      barrier  value    blocks             data
    wait      yes      parity   the role's own
    arrive    yes      count    the one signalled
    expect    yes      bytes    the role's own
    copy      yes      bytes    the receivers      one (buffer slot, step)
    write                       the one written    one
    read                        the one read       one
    mma                         the role's own     one for each operand
    mma_wait           pending
    """

    kind: str
    barrier: Slot | None = None
    value: int = 0
    blocks: tuple[int, ...] = ()
    data: tuple[tuple[Slot, Hashable], ...] = ()
    site: str = field(default="", compare=False)


def _whole(name: str, value: int, least: int, most: int | None = None) -> int:
    return check_count(name, operator.index(value) if hasattr(value, "__index__") else value, least, most)


def _text(name: str, value: str) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"{name} must be a string that is not empty, not {value!r}")
    return value


@dataclass(frozen=True)
class _Array:
    name: str
    slots: int

    def __len__(self) -> int:
        return self.slots

    def __iter__(self) -> Iterator[Slot]:
        return (Slot(self.name, slot) for slot in range(self.slots))


@dataclass(frozen=True)
class Barrier(_Array):
    """`slots` mbarriers in every block. An index past them is accepted, as in CUDA, and the checker reports its use."""

    arrivals: int

    def __getitem__(self, slot: int) -> Slot:
        return Slot(self.name, _whole("a barrier's index", slot, 0))


@dataclass(frozen=True)
class Buffer(_Array):
    """`slots` pieces of shared memory in every block. A write or a copy fills a whole slot."""

    def __getitem__(self, slot: int) -> Slot:
        return Slot(self.name, _whole(f"an index of {self.name}", slot, 0, self.slots - 1))


class Role:
    """One sequential actor: a thread, a warp or a warpgroup. Each method adds one action to `actions`.

    `step` is any hashable value that names which data is meant: a read must find what was written under that name.
    `site` labels a line of the kernel's source. A mutant changes, in all roles of one group, all actions of one kind
    on one barrier that have the same site. So give a site only to tell two such lines apart, such as "drain".
    """

    def __init__(self, protocol: "Protocol", name: str, block: int, group: str) -> None:
        self._protocol = protocol
        self._own = (block,)
        self.name, self.block, self.group = name, block, group
        self.actions: list[Action] = []

    def __repr__(self) -> str:
        return f"<Role {self.name} of block {self.block}: {len(self.actions)} actions>"

    def wait(self, barrier: Slot, parity: int, *, site: str = "") -> None:
        """Blocks while the running phase has this parity. On a new barrier 0 blocks, and 1 passes at once."""
        self.actions.append(Action("wait", self._barrier(barrier), _whole("parity", parity, 0, 1), self._own, (), site))

    def arrive(self, barrier: Slot, count: int = 1, block: int | None = None, *, site: str = "") -> None:
        """Arrives `count` times at once, in the role's own block or in the peer `block`."""
        count = _whole("count", count, 1, MAX_ARRIVALS)
        self.actions.append(Action("arrive", self._barrier(barrier), count, self._block(block), (), site))

    def expect(self, barrier: Slot, nbytes: int, *, site: str = "") -> None:
        """arrive.expect_tx: one arrival, and the phase also waits for `nbytes` of copies."""
        nbytes = _whole("nbytes", nbytes, 0, MAX_BYTES)
        self.actions.append(Action("expect", self._barrier(barrier), nbytes, self._own, (), site))

    def copy(
        self,
        buffer: Slot,
        barrier: Slot,
        nbytes: int,
        *,
        step: Hashable,
        blocks: Iterable[int] | None = None,
        site: str = "",
    ) -> None:
        """Starts a TMA load or an st.async. It lands at any later time, separately in each of `blocks` (by default
        the role's own), and then counts `nbytes` on that block's barrier. Only a receiver must outlive it."""
        nbytes, receivers = _whole("nbytes", nbytes, 1, MAX_BYTES), self._receivers(blocks)
        self.actions.append(
            Action("copy", self._barrier(barrier), nbytes, receivers, (self._data(buffer, step),), site)
        )

    def write(self, buffer: Slot, *, step: Hashable, block: int | None = None) -> None:
        """Ordinary stores, to the role's own block or to the peer `block`."""
        self.actions.append(Action("write", None, 0, self._block(block), (self._data(buffer, step),)))

    def read(self, buffer: Slot, *, step: Hashable, block: int | None = None) -> None:
        """Ordinary loads, from the role's own block or from the peer `block`."""
        self.actions.append(Action("read", None, 0, self._block(block), (self._data(buffer, step),)))

    def mma(self, *buffers: Slot, step: Hashable = None, steps: Sequence[Hashable] | None = None) -> None:
        """Commits a wgmma group, which keeps reading `buffers` until an `mma_wait` covers it. So does a TMA store.
        Give one `step` for all the buffers, or `steps` with one for each."""
        if buffers and (step is None) == (steps is None):
            raise TypeError("mma takes either step or steps")
        if steps is None:
            steps = [step] * len(buffers)
        if len(steps) != len(buffers):
            raise ValueError(f"steps must have one entry for each of the {len(buffers)} buffers, not {len(steps)}")
        self.actions.append(Action("mma", None, 0, self._own, tuple(map(self._data, buffers, steps))))

    def mma_wait(self, pending: int = 0, *, site: str = "") -> None:
        """Blocks until at most the latest `pending` of this role's groups are unfinished."""
        self.actions.append(Action("mma_wait", None, _whole("pending", pending, 0), (), (), site))

    def _barrier(self, barrier: Slot) -> Slot:
        if not isinstance(barrier, Slot) or barrier.name in self._protocol.buffers:
            raise TypeError(f"barrier must be one slot of a barrier, such as full[0], not {barrier}")
        return barrier

    def _data(self, buffer: Slot, step: Hashable) -> tuple[Slot, Hashable]:
        made = self._protocol.buffers.get(buffer.name) if isinstance(buffer, Slot) else None
        if made is None or buffer.slot >= made.slots:
            raise TypeError(f"buffer must be one slot of a buffer of this protocol, such as tile[0], not {buffer}")
        try:
            hash(step)
        except TypeError:
            raise TypeError(f"step must be hashable, such as a number or a tuple, not {step!r}") from None
        return buffer, step

    def _block(self, block: int | None) -> tuple[int]:
        return self._own if block is None else (_whole("block", block, 0, self._protocol.blocks - 1),)

    def _receivers(self, blocks: Iterable[int] | None) -> tuple[int, ...]:
        if blocks is None:
            return self._own
        if not isinstance(blocks, Iterable):
            raise TypeError(f"blocks must list the receivers, such as (0, 1), not {blocks!r}")
        receivers = sorted(_whole("each of blocks", block, 0, self._protocol.blocks - 1) for block in blocks)
        if not receivers or len(set(receivers)) < len(receivers):
            raise ValueError(f"blocks must name at least one block, and none twice, not {receivers}")
        return tuple(receivers)


class Protocol:
    """The barriers, buffers and roles of one cluster of `blocks` blocks. `bounds` says in words what was unrolled.

    Every block starts with its barriers made and its buffers unwritten, and exits when all of its roles have ended.
    """

    def __init__(self, name: str, blocks: int = 1, bounds: str = "") -> None:
        self.name = _text("name", name)
        self.blocks = _whole("blocks", blocks, 1, MAX_BLOCKS)
        self.bounds = bounds
        self.barriers: dict[str, Barrier] = {}
        self.buffers: dict[str, Buffer] = {}
        self.overlaps: list[tuple[str, str]] = []
        self.roles: list[Role] = []

    def __repr__(self) -> str:
        return f"<Protocol {self.name}: {len(self.roles)} roles, {sum(len(r.actions) for r in self.roles)} actions>"

    def barrier(self, name: str, arrivals: int = 1, slots: int = 1) -> Barrier:
        """A phase ends after `arrivals` arrivals, once as many bytes have landed as were expected."""
        arrivals = _whole(f"arrivals of {name}", arrivals, 1, MAX_ARRIVALS)
        made = self.barriers[name] = Barrier(self._unused(name), _whole("slots", slots, 1), arrivals)
        return made

    def buffer(self, name: str, slots: int = 1) -> Buffer:
        """Where several writers each fill a part of one tile, make a buffer for each part."""
        made = self.buffers[name] = Buffer(self._unused(name), _whole("slots", slots, 1))
        return made

    def overlap(self, a: Buffer, b: Buffer) -> None:
        """Says that every slot of `a` may share bytes with every slot of `b`."""
        for name, buffer in (("a", a), ("b", b)):
            if not isinstance(buffer, Buffer) or self.buffers.get(buffer.name) is not buffer:
                raise TypeError(f"{name} must be a whole buffer of this protocol, not {buffer}")
        if a is b:
            raise ValueError(f"a and b must be two buffers, but both are {a.name}")
        self.overlaps.append((a.name, b.name))

    def role(self, name: str, block: int = 0, *, group: str | None = None) -> Role:
        """Roles that run the same source share a `group`, such as "Math" for "Math warp 3". It defaults to `name`."""
        name, block = _text("name", name), _whole("block", block, 0, self.blocks - 1)
        if any(role.name == name and role.block == block for role in self.roles):
            raise ValueError(f"name {name!r} is already that of a role in block {block}")
        self.roles.append(Role(self, name, block, name if group is None else _text("group", group)))
        return self.roles[-1]

    def _unused(self, name: str) -> str:
        if _text("name", name) in self.barriers or name in self.buffers:
            raise ValueError(f"name {name!r} is already that of a barrier or a buffer")
        return name
