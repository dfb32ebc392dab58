"""Ranks that share one GPU and one process."""

import threading
from typing import Any

import torch

from warploom.comm import faults
from warploom.comm.call import WITHOUT_NVLS
from warploom.comm.kernels import plan
from warploom.comm.kernels.plan import CommContext
from warploom.comm.kernels.workspace import Workspace
from warploom.comm.transport import Transport, load
from warploom.runtime.groups import borrow_stream, compute_groups
from warploom.runtime.target import describe_card

ALGORITHMS = WITHOUT_NVLS


class Rendezvous:
    """Where the ranks' threads exchange Python values."""

    def __init__(self, ranks: int, seconds: float) -> None:
        self._values: dict[int, Any] = {}
        self._result: list[Any] = []
        self._barrier = threading.Barrier(ranks, self._close_round, seconds)
        self._seconds = seconds

    def _close_round(self) -> None:
        self._result = [self._values.pop(rank) for rank in range(self._barrier.parties)]

    def exchange(self, rank: int, value: Any) -> list[Any]:
        self._values[rank] = value
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            absent = [each for each in range(self._barrier.parties) if each not in self._values]
            raise faults.error(faults.absence(absent or [rank], self._seconds)) from None
        return list(self._result)


class LocalBootstrap:
    """A local rank's counterpart of `Bootstrap`."""

    def __init__(self, rendezvous: Rendezvous, rank: int, stream: torch.cuda.Stream) -> None:
        self.rendezvous, self.rank, self.stream, self.device = rendezvous, rank, stream, stream.device

    def exchange(self, value: Any) -> list[Any]:
        return self.rendezvous.exchange(self.rank, value)

    def empty(self, transport: Transport, nbytes: int) -> torch.Tensor:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        transport.expose(memory, [0] * transport.context.workspace.ranks)
        return memory


def _streams(count: int, sms: int | None, device: torch.device, owner: object) -> list[torch.cuda.Stream]:
    """Never a green context's first stream, which every user of the same split shares."""
    if sms is None:
        return [torch.cuda.Stream(device) for _ in range(count)]
    try:
        groups = compute_groups([sms] * count, device=device)
    except ValueError as error:
        raise ValueError(f"sms is {sms}, for each of {count} ranks: that {error}") from None
    return [stream for group in groups if (stream := borrow_stream(group.stream, owner))]


def connect(
    workspace: Workspace, sms: int | None, seconds: float, device: torch.device
) -> list[tuple[Transport, LocalBootstrap]]:
    count = workspace.ranks
    memory = torch.empty(count, workspace.nbytes, dtype=torch.uint8, device=device)
    streams = _streams(count, sms, device, memory)
    addresses = tuple(row.data_ptr() for row in memory)
    context = CommContext(workspace, sms or describe_card(device.index).sms, sms is None, 0, seconds, addresses)
    load(plan.every_launch(context, ALGORITHMS), device)
    for row in memory:
        workspace.prepare(row)
    rendezvous, ranks = Rendezvous(count, seconds), []
    notified: set[int] = set()
    for rank, stream in enumerate(streams):
        transport = Transport(context._replace(rank=rank), memory, streams[:rank] + streams[rank + 1 :], notified)
        ranks.append((transport, LocalBootstrap(rendezvous, rank, stream)))
    torch.cuda.current_stream(device).synchronize()
    return ranks
