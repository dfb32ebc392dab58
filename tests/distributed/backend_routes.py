"""Runs a scenario on a rank with the backend's calls going one way or the other, and notes which way they went."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

import warploom as wl
from warploom.integrations.distributed import group as distributed_group

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
served = []  # the names of the calls that reached a communicator


class Spy:
    """A real communicator. On the CPU it hides its fallback, so that CI follows the route that CUDA tensors take."""

    def __init__(self, group, *, timeout, device):
        self.real = wl.Communicator(group, timeout=timeout, device=device)
        assert device.type == "cpu" or not self.real.fallback, self.real.fallback
        self.fallback = None

    def __getattr__(self, name):
        if name not in COLLECTIVES:
            return getattr(self.real, name)

        def call(*args):
            before = wl.stats().collectives
            result = getattr(self.real, name)(*args)
            assert self.real.device.type == "cpu" or wl.stats().collectives > before, f"no kernel ran {name}"
            served.append(name)
            return result

        return call


@contextlib.contextmanager
def expecting(*names):
    start = len(served)
    yield
    assert served[start:] == list(names)


def play(scenario, device, ours=True):
    """The scenario's result, and the calls that a communicator served. Unless `ours`, NCCL or Gloo gets them all."""
    served.clear()
    torch.manual_seed(0)
    with mock.patch.multiple(distributed_group, Communicator=Spy, _KERNEL_DEVICE=device if ours else None):
        result = scenario(device)
        dist.barrier()
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result), served
