"""How the ranks of one engine hear from one another on the host, apart from whatever the user's group is doing.

`exchange` gives every rank's value, and raises CommunicatorError if one has closed its link, or is silent for too long.
"""

import contextlib
import pickle
import time
from collections.abc import Iterator
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from warploom.comm.faults import CommunicatorError, named
from warploom.torch_private.c10d import register_only_backend

_LENGTH_BYTES, _FIRST_BYTES = 8, 64  # a step with no news fits the first message
_NEWS, _NEVER_SENT = range(2)  # tags
_GONE = object()


def lost(ranks: list[int]) -> CommunicatorError:
    return CommunicatorError(f"the engine has lost {named(ranks)}, which died, failed or closed")


def _late(rank: int, seconds: float) -> CommunicatorError:
    return CommunicatorError(f"rank {rank} did not make the same call to its engine within {seconds:g} s")


class ThreadLink:
    """Between local ranks. `mail[a][b]` goes from b to a."""

    def __init__(self, mail: list[list[SimpleQueue[Any]]], rank: int, seconds: float) -> None:
        self.mail, self.rank, self.size, self.seconds = mail, rank, len(mail), seconds

    def _send(self, value: Any) -> None:
        for boxes in self.mail:
            boxes[self.rank].put(value)

    def _receive(self, peer: int) -> Any:
        try:
            value = self.mail[self.rank][peer].get(timeout=self.seconds)
        except Empty:
            raise _late(peer, self.seconds) from None
        if value is _GONE:
            raise lost([peer])
        return value

    def exchange(self, value: Any) -> list[Any]:
        self._send(value)
        return [self._receive(peer) for peer in range(self.size)]

    def close(self) -> None:
        self._send(_GONE)

    def hang_up(self) -> list[int]:
        self.close()
        return []


class ProcessLink:
    """Gloo connections of the engine's own, which break as soon as a process ends. Making one is collective.

    Each rank writes straight to every other: that is one hop, and tells which rank is missing.
    """

    def __init__(self, group: dist.ProcessGroup, seconds: float) -> None:
        self.rank, self.size, self.seconds = group.rank(), group.size(), seconds
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        # Not dist.new_group, which ranks outside `group` would have to call too.
        shared = group.get_group_store()
        self.store = dist.PrefixStore(f"warploom/engine {shared.add(f'warploom/engines of {self.rank}', 1)}", shared)
        self.gloo: Any = dist.ProcessGroupGloo(self.store, self.rank, self.size, timedelta(seconds=seconds))

    def as_group(self) -> dist.ProcessGroup:
        """The same connections, for collectives on the CPU. torch.distributed keeps no reference to it."""
        group, kind = dist.ProcessGroup(self.store, self.rank, self.size), dist.ProcessGroup.BackendType.GLOO
        register_only_backend(group, torch.device("cpu"), kind, self.gloo)
        return group

    @contextlib.contextmanager
    def _blaming(self, peer: int, seconds: float) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            late = time.monotonic() - start >= 0.99 * seconds
            gone = sorted({peer, *self.hang_up()})  # that peer may only have been the first to notice
            raise _late(peer, seconds) if late else lost(gone) from error

    def _swap(self, data: bytearray, lengths: list[int], seconds: float) -> list[bytearray]:
        """`lengths` are those of each rank's data."""
        heard, waits = [data if at == self.rank else bytearray(n) for at, n in enumerate(lengths)], []
        for peer in self.peers:
            with self._blaming(peer, seconds):
                for move, message in (self.gloo.recv, heard[peer]), (self.gloo.send, data):
                    if message:
                        waits.append((peer, move([torch.frombuffer(message, dtype=torch.uint8)], peer, _NEWS)))
        for peer, work in waits:
            with self._blaming(peer, seconds):
                work.wait(timedelta(seconds=seconds))
        return heard

    def exchange(self, value: Any, seconds: float | None = None) -> list[Any]:
        pickled, seconds = pickle.dumps(value), seconds or self.seconds
        data = bytearray(len(pickled).to_bytes(_LENGTH_BYTES) + pickled).ljust(_FIRST_BYTES)
        firsts = self._swap(data[:_FIRST_BYTES], [_FIRST_BYTES] * self.size, seconds)
        lengths = [max(0, _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES]) - _FIRST_BYTES) for first in firsts]
        rests = self._swap(data[_FIRST_BYTES:], lengths, seconds) if any(lengths) else [bytearray()] * self.size
        return [pickle.loads(first[_LENGTH_BYTES:] + rest) for first, rest in zip(firsts, rests, strict=True)]

    def close(self) -> None:
        self.gloo = None

    def hang_up(self) -> list[int]:
        """Close at once, after a failure. The first call returns the peers that are known to have gone."""
        # A traceback may keep the connections alive. Gloo has no call that closes them, but a timeout does.
        peers, self.peers, unanswered = self.peers, [], {}
        for peer in peers:
            with contextlib.suppress(RuntimeError):
                unanswered[peer] = self.gloo.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
        for work in unanswered.values():
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(milliseconds=1))
        return [peer for peer in peers if peer not in unanswered]
