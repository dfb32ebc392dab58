"""Making process groups, and reaching their backends."""

import contextlib
import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from warploom.attributes import temporarily

__all__ = ["AsyncCollectiveTensor"]

_BEFORE_2_13 = {  # the names that a group's methods had
    "all_to_all_single": "alltoall_base",
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def device_types(group: dist.ProcessGroup) -> list[torch.device]:
    return group._device_types


def backends(group: dist.ProcessGroup) -> dict[torch.device, Any]:
    """By device type."""
    return {device: group._get_backend(device) for device in device_types(group)}


def timeout_of(backend: Any) -> timedelta:
    return backend.options._timeout


def register_only_backend(group: dist.ProcessGroup, device: torch.device, kind: Any, backend: Any) -> None:
    """For a group that torch.distributed has not made, and so keeps no reference to."""
    group._register_backend(device, kind, backend)
    group._set_default_backend(kind)


class WrappingGroup(dist.ProcessGroup):
    """Made as a registered backend is. What a subclass does not override goes to the backends of a Gloo and NCCL group.

    A subclass defines each collective under its name in torch 2.13.
    """

    def __init_subclass__(cls) -> None:
        for name, older in _BEFORE_2_13.items():
            setattr(cls, older, vars(cls)[name])

    def __init__(self, setting: Any, nccl_options: Any) -> None:
        inner = _inner_group(setting, nccl_options)
        super().__init__(inner.rank(), inner.size())  # type: ignore[call-arg]
        self._inner = inner
        self._name = self._description = ""
        self.coalescing = False  # whether calls belong to one launch of the backend's, whose work alone is waited for
        self.bound_device_id = inner.bound_device_id  # registering a backend binds it to this
        for device, backend in backends(inner).items():
            kind = self.BackendType.GLOO if backend.name() == "gloo" else self.BackendType.NCCL  # or "nccl2"
            self._register_backend(device, kind, backend)
        self.bound_device_id = None  # or a device mesh would try to split this group
        self._set_default_backend(self.BackendType.__members__[inner.name().upper()])

    def delegate(self, collective: str, args: Any, kwargs: Any) -> Any:
        return getattr(self._inner, _BEFORE_2_13.get(collective, collective))(*args, **kwargs)

    # c10d keeps a group's name in its backends, where it would replace the inner group's.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._inner._set_group_desc(description)

    def get_group_store(self) -> dist.Store:
        return self._inner.get_group_store()

    def _start_coalescing(self, device: torch.device) -> None:
        self._inner._start_coalescing(device)
        self.coalescing = True

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        self.coalescing = False
        return self._inner._end_coalescing(device)

    def shutdown(self) -> None:
        if self._inner in c10d._world.pg_map:
            dist.destroy_process_group(self._inner)

    def abort(self) -> None:
        if self._inner in c10d._world.pg_map:
            c10d._abort_process_group(self._inner)


def unwrapped(group: Any) -> Any:
    return group._inner if isinstance(group, WrappingGroup) else group


def _inner_group(setting: Any, nccl_options: Any) -> dist.ProcessGroup:
    """It is made as c10d makes any other, so that it has a store and a name that resolves.

    `new_group` cannot do it: that needs a default group, and all of its ranks.
    """
    name, ranks = c10d.GroupName(f"{setting.group_id}:inner"), setting.global_ranks_in_group
    with _splitting_as_outer(setting):
        inner, _ = c10d._new_process_group_helper(
            setting.group_size,
            setting.group_rank,
            ranks,
            dist.Backend("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"),
            setting.store,
            name,
            backend_options=nccl_options,
            timeout=setting.timeout,
            pg_tag=name,  # or a search for a group by its ranks would find this one first
            device_id=_device_id(setting),
        )
    c10d._world.pg_group_ranks[inner] = {rank: place for place, rank in enumerate(ranks or range(inner.size()))}
    return inner


def _device_id(setting: Any) -> torch.device | None:
    """The caller's `device_id`, for this group or else the default one. From torch 2.15 NCCL connects as it is made,
    and on a GPU that it guesses unless it is given one. Older releases connect the group that we return."""
    if (outer := getattr(setting, "process_group", None)) is None:
        return None
    world = dist.group.WORLD
    return outer.bound_device_id or (world._inner.bound_device_id if isinstance(world, WrappingGroup) else None)


@contextlib.contextmanager
def _splitting_as_outer(setting: Any) -> Iterator[None]:
    """c10d would split the inner group's NCCL from that of a default group that is bound to a GPU. That needs the ranks
    outside the new group too, which take no part where c10d has found nothing to split for the outer group."""
    world = dist.group.WORLD
    if world is None or getattr(setting, "split_from", world) is not None:
        yield
        return
    with temporarily(world, "bound_device_id", None):
        yield


def batch_p2p_on_inner_groups() -> None:
    """`batch_isend_irecv` fuses its calls only on a group of c10d's own class. Unfused, NCCL's can deadlock."""
    stock = dist.P2POp.__init__

    @functools.wraps(stock)
    def init(self: dist.P2POp, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self.group = unwrapped(self.group)

    dist.P2POp.__init__ = init  # type: ignore[method-assign]
