"""What a kernel's author states: buffers, roles, and what each role does to each buffer. Never a barrier."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from warploom.runtime.arch import SM90

GROUP_WARPS = 4
MAX_STAGES = 32
MAX_REGISTERS = 255  # that a thread can name, though 256 are set aside for it
LOADS, WRITES, SENDS, READS, KEEPS = "loads", "writes", "sends", "reads", "keeps"
COPY_UNIT = 16  # TMA moves whole multiples of so many bytes
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires return short signed sizeof static static_assert static_cast struct switch template this thread_local throw
    true try typedef typeid typename union unsigned using virtual void volatile wchar_t while xor xor_eq
"""


def check_name(what: str, name: object) -> None:
    """Names become C++ identifiers."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"{what} must be a letter followed by letters, digits or underscores, not {name!r}")
    if name in _KEYWORDS.split():
        raise ValueError(f"{what} cannot be {name!r}, which is a C++ keyword")


def check_count(what: str, value: object, least: int = 1, most: int | None = None) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if value < least or (most is not None and value > most):
        span = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{what} must be {span}, not {value}")
    return value


@dataclass(frozen=True)
class Buffer:
    """Shared memory, which becomes the C++ type `name`.

    nbytes: of each stage.
    stages: fixes how many there are. By default, the plan decides.
    """

    name: str
    nbytes: int
    stages: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_name("a buffer's name", self.name)
        check_count(f"nbytes of {self.name}", self.nbytes)
        if self.stages is not None:
            check_count(f"stages of {self.name}", self.stages, most=MAX_STAGES)


@dataclass(frozen=True)
class Peers:
    """Blocks of a cluster that work together.

    sizes: how many there are, or the counts that a launch may have.
    """

    name: str
    sizes: int | Iterable[int]

    def __post_init__(self) -> None:
        check_name("the peers' name", self.name)
        sizes = tuple(self.sizes) if isinstance(self.sizes, Iterable) else (self.sizes,)
        for size in sizes or (None,):
            check_count(f"sizes of {self.name}", size, most=SM90.max_cluster)
        object.__setattr__(self, "sizes", tuple(sorted(set(sizes))))

    @property
    def _sizes(self) -> tuple[int, ...]:
        assert isinstance(self.sizes, tuple)
        return self.sizes


@dataclass(frozen=True, eq=False)
class Use:
    """One thing that a role does. Made by the role's methods."""

    role: "Role"
    kind: str
    buffers: tuple[Buffer, ...]
    peers: Peers | None = None
    in_flight: int = 0
    late: bool = False

    def __post_init__(self) -> None:
        what = f"{self.role.name}.{self.kind}"
        if not self.buffers or not all(isinstance(buffer, Buffer) for buffer in self.buffers):
            raise TypeError(f"{what} takes one or more Buffers, not {self.buffers!r}")
        if not isinstance(self.peers, Peers) and (self.peers is not None or self.kind == SENDS):
            raise TypeError(f"the blocks in {what} must be Peers, not {self.peers!r}")
        check_count(f"in_flight of {what}", self.in_flight, least=0, most=7)
        for buffer in self.buffers:
            if self.buffers.count(buffer) > 1:
                raise ValueError(f"{what} names {buffer.name} twice")
            if self.kind == LOADS and buffer.nbytes % COPY_UNIT:
                raise ValueError(
                    f"{what} {buffer.name} of {buffer.nbytes} bytes, but TMA moves multiples of {COPY_UNIT}"
                )


@dataclass(frozen=True)
class Role:
    """So many specialised `warps`, such as a producer or a consumer, which become the C++ type `name`.

    teams: equal groups of the warps that take tiles in turn (ping-pong).
    registers: the fewest that each thread needs. Where an even split is too few, `setmaxnreg` moves them between roles.
    relay: an order barrier makes its warpgroups issue each step's wgmmas one after another, in a fixed rotation.
    beside: a role whose warpgroup and registers this one shares.
    """

    name: str
    warps: int = 1
    teams: int = field(default=1, kw_only=True)
    registers: int = field(default=40, kw_only=True)
    relay: bool = field(default=False, kw_only=True)
    beside: "Role | None" = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_name("a role's name", self.name)
        check_count(f"warps of {self.name}", self.warps)
        check_count(f"teams of {self.name}", self.teams)
        check_count(f"registers of {self.name}", self.registers, most=MAX_REGISTERS)
        if self.warps % self.teams:
            raise ValueError(f"{self.name}'s {self.warps} warps do not divide into {self.teams} teams")
        if self.relay and (self.teams > 1 or self.warps % GROUP_WARPS or self.warps == GROUP_WARPS):
            raise ValueError(f"{self.name}'s relay needs one team of two or more whole warpgroups")
        if self.beside is not None and (not isinstance(self.beside, Role) or self.beside.beside):
            raise TypeError(f"beside of {self.name} must be a Role that is beside no other, not {self.beside!r}")
        if self.beside and (self.teams > 1 or self.relay):
            raise ValueError(f"{self.name} is beside another role, so it can have neither teams nor a relay")

    @property
    def _team_warps(self) -> int:
        return self.warps // self.teams

    def loads(self, *buffers: Buffer, shared_by: Peers | None = None) -> Use:
        """One thread fills the buffers by TMA. Peers that share them each fetch a part, and multicast it."""
        return Use(self, LOADS, buffers, shared_by)

    def writes(self, *buffers: Buffer) -> Use:
        """Every warp fills its part of the buffers with ordinary stores."""
        return Use(self, WRITES, buffers)

    def sends(self, *buffers: Buffer, among: Peers) -> Use:
        """Every warp stores asynchronously into the peers' buffers. Once in a kernel, so outside any loop."""
        return Use(self, SENDS, buffers, among)

    def reads(self, *buffers: Buffer, in_flight: int = 0, late: bool = False) -> Use:
        """Every warp reads the buffers. With wgmma or TMA stores, it goes on with `in_flight` groups unfinished.

        late: the read is deferred to the role's next step, even if that is in the next tile. Such a role has one
            Steps loop, with an ordinary read and then a late one, and neither teams nor `in_flight`. In each step:
            1. Wait for the ordinary stage. Issue its wgmmas, and then those on the previous step's late stage.
            2. Wait for the first group, and release its stage. Then wait for this step's late stage.
            3. Wait for the second group, and release the previous step's late stage.
            4. Do the late reads that follow Steps in the previous tile, and release their stages.
            A tile with no steps, and the end of the loop, finish whatever is still deferred.
        """
        return Use(self, READS, buffers, in_flight=in_flight, late=bool(late))

    def keeps(self, *buffers: Buffer) -> Use:
        """The role has the buffers to itself, so they need memory and no barrier."""
        return Use(self, KEEPS, buffers)


class Loop:
    def __init__(self, *body: "Use | Steps") -> None:
        allowed = (Use, Steps) if isinstance(self, Tiles) else (Use,)
        if not body:
            raise ValueError(f"{type(self).__name__} needs at least one thing to do")
        for item in body:
            if not isinstance(item, allowed):
                inside = "what roles do, and Steps" if isinstance(self, Tiles) else "only what roles do"
                raise TypeError(f"{type(self).__name__} holds {inside}, not a {type(item).__name__}")
        self._body = body


class Steps(Loop):
    """A mainloop over `body`. Its length may differ from tile to tile, and may be zero."""


class Tiles(Loop):
    """A persistent block's loop over its tiles. `body` is what roles do for each, and `Steps`."""
