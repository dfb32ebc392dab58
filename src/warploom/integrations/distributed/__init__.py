"""Importing this registers the backend `"warploom"` with torch.distributed."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from warploom.integrations.distributed.group import BACKEND, RoutingGroup
from warploom.runtime.versions import require

__all__: list[str] = []


def _device_id(setting: Any) -> torch.device | None:
    """The caller's `device_id`, for this group or else the default one. From torch 2.15 NCCL connects as it is made,
    and on a GPU that it guesses unless it is given one. Older releases connect the group that we return."""
    if (outer := getattr(setting, "process_group", None)) is None:
        return None
    world = dist.group.WORLD
    return outer.bound_device_id or (world._inner.bound_device_id if isinstance(world, RoutingGroup) else None)


@contextlib.contextmanager
def _splitting_as_outer(setting: Any) -> Iterator[None]:
    """c10d would split the inner group's NCCL from that of a default group that is bound to a GPU. That needs the ranks
    outside the new group too, which take no part where c10d has found nothing to split for the outer group."""
    world = dist.group.WORLD
    if world is None or getattr(setting, "split_from", world) is not None:
        yield
        return
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = bound


def _make_group(setting: Any, nccl_options: Any) -> RoutingGroup:
    """The inner group is made as c10d makes any other, so that it has a store and a name that resolves.

    `new_group` cannot do it: that needs a default group, and all of its ranks.
    """
    name, ranks = c10d.GroupName(f"{setting.group_id}:inner"), setting.global_ranks_in_group
    backends = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    with _splitting_as_outer(setting):
        inner, _ = c10d._new_process_group_helper(
            setting.group_size,
            setting.group_rank,
            ranks,
            dist.Backend(backends),
            setting.store,
            name,
            backend_options=nccl_options,
            timeout=setting.timeout,
            pg_tag=name,  # or a search for a group by its ranks would find this one first
            device_id=_device_id(setting),
        )
    c10d._world.pg_group_ranks[inner] = {rank: place for place, rank in enumerate(ranks or range(inner.size()))}
    return RoutingGroup(inner)


def _batch_on_inner_groups() -> None:
    """`batch_isend_irecv` fuses its calls only on a group of c10d's own class. Unfused, NCCL's can deadlock."""
    stock = dist.P2POp.__init__

    @functools.wraps(stock)
    def init(self: dist.P2POp, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if isinstance(self.group, RoutingGroup):
            self.group = self.group._inner

    dist.P2POp.__init__ = init  # type: ignore[method-assign]


require("torch")
dist.Backend.register_backend(BACKEND, _make_group, extended_api=True, devices=["cpu", "cuda"])
_batch_on_inner_groups()
