"""The tensor-parallel group of one engine: how its ranks meet, and agree on what they are making."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from warploom.comm.api import Communicator
from warploom.comm.faults import CommunicatorError
from warploom.comm.local import LocalBootstrap
from warploom.engine.links import ProcessLink, ThreadLink, lost
from warploom.runtime import capture
from warploom.torch_private import c10d

Facts = dict[str, Any]
# Ranks agree before each step, so a collective never has long to wait. A peer that loads may take much longer.
COLLECTIVE_SECONDS, LOADING_SECONDS = 120.0, 1800.0
_unavailable: "weakref.WeakKeyDictionary[Communicator, str]" = weakref.WeakKeyDictionary()


def difference(facts: Mapping[int, Facts]) -> str | None:
    """The first fact on which two ranks differ, in words. Bytes are hashes, and not worth showing."""
    (first, ours), *others = facts.items()
    for rank, theirs in others:
        for name, value in ours.items():
            if theirs.get(name) != value:
                shown = "" if isinstance(value, bytes) else f": {value!r} and {theirs.get(name)!r}"
                return f"ranks {first} and {rank} differ in {name}{shown}"
    return None


def _check_alike(facts: Mapping[int, Facts]) -> None:
    if unlike := difference(facts):
        raise ValueError(f"every rank must make the same engine, but {unlike}")


class TPGroup:
    local = False
    link: ProcessLink | ThreadLink

    def __init__(self, rank: int, size: int, comm: Communicator | None) -> None:
        self.rank, self.size, self.comm = rank, size, comm
        self.owns_comm, self.failed = comm is None, False

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """All of the constructor's work that may fail."""
        if self.comm is not None:
            if why := _unavailable.get(self.comm):
                raise ValueError(f"group is a communicator that {why}")
            _unavailable[self.comm] = "another engine is using: close that first"
        try:
            yield
        except BaseException:
            self._release()
            raise

    def settle(self, facts: Facts, device: torch.device, room: int) -> int:
        """Check that the ranks' facts agree. `room` is the device's free bytes; returns what each rank may use."""
        raise NotImplementedError

    def connect(self, device: torch.device) -> Communicator:
        assert self.comm
        return self.comm

    def check(self) -> None:
        assert self.comm
        self.comm.check()

    def fail(self, error: BaseException) -> BaseException:
        """Make the other ranks fail too. Returns the cause, which may be that one of them has gone."""
        self.failed, gone = True, self.link.hang_up()
        if not gone:
            return error
        # A collective's own error may name a rank that was only the first to notice, or none at all.
        cause = CommunicatorError(f"{lost(gone)}; this rank saw: {error}")
        cause.__cause__ = error
        return cause

    def _release(self) -> None:
        if self.comm and (self.failed or self.owns_comm):
            self.comm._dismiss_faults()  # the engine has checked every step, or else has raised
        if self.comm and self.failed:
            _unavailable[self.comm] = "a failed engine has left out of step: make a new one"
        elif self.comm:
            _unavailable.pop(self.comm, None)
        if self.comm and self.owns_comm:
            self.comm.close()
        self.comm = None

    def leave(self) -> None:
        """Once the device has finished."""
        self._release()
        self.link.close()


class ProcessTPGroup(TPGroup):
    link: ProcessLink

    def __init__(self, group: dist.ProcessGroup, comm: Communicator | None) -> None:
        super().__init__(group.rank(), group.size(), comm)
        backend, *_ = c10d.backends(group).values()
        self.group, self.seconds = group, comm._seconds if comm else c10d.timeout_of(backend).total_seconds()
        self.link, self.stopped = ProcessLink(group, self.seconds), False

    def _handshake(self, value: Any = None, *, error: str | None = None) -> list[Any]:
        """A rank that has failed says so at whichever handshake the others reach next, and that one is their last."""
        self.stopped = True
        errors, values = zip(*self.link.exchange((error, value), LOADING_SECONDS), strict=True)
        for rank, theirs in enumerate(errors):
            if theirs and not error:
                raise RuntimeError(f"rank {rank} could not make its engine: {theirs}")
        self.stopped = False
        return list(values)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        try:
            with super().setting_up():
                yield
                self._handshake()
        except BaseException as error:
            if isinstance(error, Exception) and not self.stopped:
                with contextlib.suppress(RuntimeError):
                    self._handshake(error=f"{type(error).__name__}: {error}")
            self.link.close()
            raise

    def settle(self, facts: Facts, device: torch.device, room: int) -> int:
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else self.rank
        everyones, gpus, rooms = zip(*self._handshake((facts, gpu, room)), strict=True)
        _check_alike(dict(enumerate(everyones)))
        return min(room // gpus.count(gpu) for gpu, room in zip(gpus, rooms, strict=True))

    def connect(self, device: torch.device) -> Communicator:
        """On the CPU the sums go over the engine's own connections, which leaves the user's group free at all times."""
        if self.comm is None:
            group = self.link.as_group() if device.type == "cpu" else self.group
            self.comm = Communicator(group, timeout=min(self.seconds, COLLECTIVE_SECONDS), device=device)
        return self.comm


@dataclass
class _Peers:
    """What the local ranks of one engine have in common."""

    mail: list[list[SimpleQueue[Any]]]
    joined: dict[int, Facts] = field(default_factory=dict)
    room: int = 0
    left: bool = False


_newest: "weakref.WeakKeyDictionary[LocalBootstrap, _Peers]" = weakref.WeakKeyDictionary()  # of each set of ranks


class LocalTPGroup(TPGroup):
    """One thread may make the ranks' engines in turn, so none waits: each follows those that came before it."""

    local = True

    def __init__(self, comm: Communicator, bootstrap: LocalBootstrap) -> None:
        super().__init__(comm.rank, comm.size, comm)
        self.cluster, self.seconds = bootstrap, comm._seconds

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        with capture.lock, super().setting_up():  # ranks join one at a time
            peers = _newest.get(self.cluster)
            if peers is None or peers.left or self.rank in peers.joined:
                ranks = range(self.size)
                peers = _newest[self.cluster] = _Peers([[SimpleQueue() for _ in ranks] for _ in ranks])
            self.peers, self.link = peers, ThreadLink(peers.mail, self.rank, self.seconds)
            yield
            peers.joined[self.rank] = self.facts

    def settle(self, facts: Facts, device: torch.device, room: int) -> int:
        self.facts = facts
        _check_alike(self.peers.joined | {self.rank: facts})
        if not self.peers.joined:
            self.peers.room = room // self.size
        return self.peers.room

    def leave(self) -> None:
        self.peers.left = True
        super().leave()


def join(group: Any) -> TPGroup | None:
    """None if there is no other rank. Between processes this is collective."""
    if isinstance(group, Communicator):
        group.check()
        if isinstance(group._bootstrap, LocalBootstrap):
            return LocalTPGroup(group, group._bootstrap)
        return ProcessTPGroup(group._bootstrap.group, group) if group.size > 1 else None
    if isinstance(group, dist.ProcessGroup):
        return ProcessTPGroup(c10d.unwrapped(group), None) if group.size() > 1 else None
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group does not include this rank")
    if group is not None:
        raise ValueError(f"group must be None, a process group or a wl.Communicator, not {type(group).__name__}")
    return None
