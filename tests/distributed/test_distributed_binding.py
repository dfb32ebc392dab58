"""What the backend asks of c10d where NCCL is named "nccl2" and connects as it is made, with Gloo in its place."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from warploom.integrations.distributed.group import RoutingGroup

GPU = torch.device("cuda", 3)


class Nccl2(dist.ProcessGroupGloo):
    def name(self):
        return "nccl2"


@pytest.fixture
def make(monkeypatch):
    """Makes a group as torch 2.15 would. Its inner group's `could_split` says whether c10d could have split one."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(c10d, "_world", c10d._World())
    monkeypatch.setattr(c10d, "_pg_group_ranks", {})

    class Inner(dist.ProcessGroup):
        pass

    def helper(*_, device_id, **__):
        inner, kinds = Inner(0, 1), dist.ProcessGroup.BackendType
        inner.bound_device_id, inner.could_split = device_id, bool(getattr(dist.group.WORLD, "bound_device_id", None))
        inner.nccl = Nccl2(dist.HashStore(), 0, 1, timedelta(seconds=10))
        inner._register_backend(torch.device("cuda"), kinds.NCCL, inner.nccl)
        inner._set_default_backend(kinds.NCCL)
        return inner, None

    def make(device_id):
        facts = {"group_id": "0", "group_size": 1, "group_rank": 0, "global_ranks_in_group": [], "store": None}
        outer = SimpleNamespace(bound_device_id=device_id)
        return RoutingGroup(SimpleNamespace(**facts, timeout=None, process_group=outer, split_from=None), None)

    monkeypatch.setattr(c10d, "_new_process_group_helper", helper)
    return make


def test_nccl_is_bound_to_the_device_id_in_subgroups_too(make):
    c10d._world.default_pg = world = make(GPU)
    for group in (world, make(None)):
        assert group._get_backend(GPU).name() == "nccl2" and group._inner.bound_device_id == GPU
        assert group.bound_device_id is None, "a device mesh would try to split it"


def test_a_subgroup_of_a_stock_group_is_not_split_by_its_members_alone(make):
    c10d._world.default_pg = world = SimpleNamespace(bound_device_id=GPU)
    assert not make(GPU)._inner.could_split and world.bound_device_id == GPU
