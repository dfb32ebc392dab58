"""Ranks that share one GPU and one process."""

import torch

from warploom.comm.call import WITHOUT_NVLS
from warploom.comm.kernels import plan
from warploom.comm.kernels.plan import CommContext
from warploom.comm.kernels.workspace import Workspace
from warploom.comm.transport import Transport, load
from warploom.runtime.groups import borrow_stream, compute_groups
from warploom.runtime.target import describe_gpu

ALGORITHMS = WITHOUT_NVLS


class LocalBootstrap:
    """The counterpart of `Bootstrap`, for ranks in one address space. They all have the same one."""

    def empty(self, transport: Transport, nbytes: int) -> torch.Tensor:
        memory = transport.memory.new_empty(nbytes)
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
) -> list[tuple[Transport, torch.cuda.Stream]]:
    count = workspace.ranks
    memory = torch.empty(count, workspace.nbytes, dtype=torch.uint8, device=device)
    streams = _streams(count, sms, device, memory)
    addresses = tuple(row.data_ptr() for row in memory)
    context = CommContext(workspace, sms or describe_gpu(device.index).sms, sms is None, 0, seconds, addresses)
    load(plan.every_launch(context, ALGORITHMS), device)
    for row in memory:
        workspace.prepare(row)
    ranks = []
    notified: set[int] = set()
    for rank, stream in enumerate(streams):
        transport = Transport(context._replace(rank=rank), memory, streams[:rank] + streams[rank + 1 :], notified)
        ranks.append((transport, stream))
    torch.cuda.current_stream(device).synchronize()
    return ranks
