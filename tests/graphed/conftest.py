from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from warploom.cudagraphs import api, pool


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it keeps operators and addresses, runs no Python again, and cannot read a value."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero"):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.steps.append((func, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class TapePool:
    stream = 0
    current_stream = capturing = synchronize = staticmethod(lambda: 0)

    def capture(self, program, buffers, reads):
        given = [buffer.clone() for buffer in buffers]
        program()
        torch._foreach_copy_(buffers, given)  # a tape runs what it records
        with Tape() as tape:
            return SimpleNamespace(replay=tape.replay, result=program())


@pytest.fixture
def rand(device):
    return partial(torch.randn, device=device)


@pytest.fixture
def block(device):
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4)).to(device).eval()


@pytest.fixture
def captures(device, monkeypatch):
    """The shapes of each graph's first input. On the CPU a tape stands in for the graph."""
    made, cls = [], TapePool if device == "cpu" else pool.OrderedPool
    capture = cls.capture

    def counted(self, program, buffers, reads):
        result = capture(self, program, buffers, reads)
        made.append(tuple(buffers[0].shape))
        return result

    monkeypatch.setattr(cls, "capture", counted)
    if device == "cpu":
        monkeypatch.setattr(api, "open_pool", lambda device: TapePool())
    torch.manual_seed(0)

    return made
