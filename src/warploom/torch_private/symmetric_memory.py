"""PyTorch's symmetric memory: allocating it, and mapping the peers'."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from warploom.torch_private.c10d import register_only_backend


class _Renumbered(dist.Store):
    """PyTorch numbers a rendezvous's keys by a count of all those in the process, which differs between ranks that
    are in different groups, and they then wait for ever. This numbers them from the start of the one rendezvous."""

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store
        self._steps: dict[str, int] = {}

    def _key(self, key: str) -> str:
        prefix, step, *rest = key.split("/")
        return "/".join([prefix, str(self._steps.setdefault(step, len(self._steps))), *rest])

    def set(self, key: str, value: Any) -> None:
        self._store.set(self._key(key), value)

    def get(self, key: str) -> bytes:
        return self._store.get(self._key(key))

    def add(self, key: str, value: int) -> int:
        return self._store.add(self._key(key), value)

    def wait(self, keys: list[str], *timeout: Any) -> None:
        self._store.wait([self._key(key) for key in keys], *timeout)


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    """Not `symmetric_memory.empty`, whose pool may reuse a block on one rank while another waits to map a new one."""
    return c10d._SymmetricMemory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device)


def rendezvous(memory: torch.Tensor, group: Any, token: str) -> Any:
    """PyTorch's handle, which keeps the peers' memory mapped. token: the same on every rank, and new each time."""
    name: Any = f"warploom-{token}"
    store = _Renumbered(dist.PrefixStore(name, group.get_group_store()))
    stand_in: Any = dist.ProcessGroup(store, group.rank(), group.size())
    stand_in.bound_device_id = group.bound_device_id  # registering a backend copies this to it
    device, kind = group._device_types[0], dist.ProcessGroup.BackendType.CUSTOM
    register_only_backend(stand_in, device, kind, group._get_backend(device))  # 2.13 asks it whether to use the store
    c10d._register_process_group(name, stand_in)
    try:
        return c10d._SymmetricMemory.rendezvous(memory, name)
    finally:
        c10d._unregister_process_group(name)
