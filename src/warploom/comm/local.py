"""Ranks that share one GPU and one process."""

import threading
from typing import Any

import torch

from warploom.comm import faults
from warploom.comm.call import SWITCHLESS
from warploom.comm.kernels import plan
from warploom.comm.kernels.plan import Site
from warploom.comm.kernels.workspace import Workspace
from warploom.comm.link import Link, load
from warploom.runtime.groups import borrow_stream, compute_groups
from warploom.runtime.target import describe_card

ALGORITHMS = SWITCHLESS


class Table:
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


class Neighbours:
    """A local rank's counterpart of `Peers`."""

    def __init__(self, table: Table, rank: int, stream: torch.cuda.Stream) -> None:
        self.table, self.rank, self.stream, self.device = table, rank, stream, stream.device

    def exchange(self, value: Any) -> list[Any]:
        return self.table.exchange(self.rank, value)

    def empty(self, link: Link, nbytes: int) -> torch.Tensor:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        link.expose(memory, [0] * link.site.workspace.ranks)
        return memory


def _streams(count: int, sms: int | None, device: torch.device, owner: object) -> list[torch.cuda.Stream]:
    """Never a compute group's first stream, which every user of the same split shares."""
    if sms is None:
        return [torch.cuda.Stream(device) for _ in range(count)]
    try:
        groups = compute_groups([sms] * count, device=device)
    except ValueError as error:
        raise ValueError(f"sms is {sms}, for each of {count} ranks: that {error}") from None
    return [stream for group in groups if (stream := borrow_stream(group.stream, owner))]


def connect(
    workspace: Workspace, sms: int | None, seconds: float, device: torch.device
) -> list[tuple[Link, Neighbours]]:
    count = workspace.ranks
    memory = torch.empty(count, workspace.nbytes, dtype=torch.uint8, device=device)
    streams = _streams(count, sms, device, memory)
    addresses = tuple(row.data_ptr() for row in memory)
    site = Site(workspace, sms or describe_card(device.index).sms, sms is None, 0, seconds, addresses)
    load(plan.every_launch(site, ALGORITHMS), device)
    for row in memory:
        workspace.prepare(row)
    table, ranks = Table(count, seconds), []
    told: set[int] = set()
    for rank, stream in enumerate(streams):
        rivals = [other for other in streams if other is not stream]
        ranks.append((Link(site._replace(rank=rank), memory, rivals, told), Neighbours(table, rank, stream)))
    torch.cuda.current_stream(device).synchronize()
    return ranks
