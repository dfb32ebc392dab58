"""What a kernel's author states. Stages, arrival counts, byte counts and addresses all follow from it."""

from typing import NamedTuple


class Role(NamedTuple):
    """Warps with one job. Its teams take turns, so a step involves one team's warps."""

    name: str
    warps: int
    teams: int = 1
    registers: int = 0  # a thread's, if the roles are to share them unevenly

    @property
    def team_warps(self) -> int:
        return self.warps // self.teams


class Buffer(NamedTuple):
    name: str
    nbytes: int
    stored_by: Role | None = None  # in a ring: the role that fills it with ordinary stores, if TMA does not


class Ring(NamedTuple):
    """Slots that hold the same buffers, as many as fit in what the rest of the pipeline leaves."""

    name: str
    buffers: tuple[Buffer, ...]
    reader: Role
    max_stages: int
    peers: str | None = None  # the run-time number of blocks that multicast into one another's slots


class Signal(NamedTuple):
    """Barriers outside the ring. A phase ends when a team of `sender` has arrived or, with none, when bytes have."""

    name: str
    sender: Role | None
    copies: int = 1
    peers: str | None = None  # the run-time number of blocks whose senders all arrive


class Pipeline(NamedTuple):
    roles: tuple[Role, ...]
    ring: Ring
    buffers: tuple[Buffer, ...] = ()
    signals: tuple[Signal, ...] = ()
    blocks_per_sm: int = 1
