"""What every launch has in common, with stand-ins for a second GPU and for an old driver."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from warploom.runtime import driver, launch
from warploom.runtime.plan import Plan
from warploom.torch_private import cuda


def test_a_launch_goes_to_its_tensors_device_and_leaves_the_current_one(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def switch(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", switch)
    monkeypatch.setattr(cuda, "device_count", lambda: 2)
    monkeypatch.setattr(cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(cuda, "current_raw_stream", "stream of {}".format)
    monkeypatch.setattr(launch, "allocate", lambda *_: seen.append(current[-1]) or torch.empty(1))
    runner = launch.Runner(Plan((), 16), torch.device("cuda", 1), (1,), torch.float16)
    runner.launchers = [SimpleNamespace(run=lambda addresses, numbers, stream: seen.append((current[-1], stream)))]
    runner.run([], (), None)
    assert seen == [1, 1, (1, "stream of 1")] and current == [0]


def test_a_driver_older_than_nvrtc_is_explained_before_a_kernel_loads(monkeypatch):
    monkeypatch.setattr(driver.cu, "cuDriverGetVersion", lambda: (0, 12080))
    monkeypatch.setattr(driver, "nvrtc_version", lambda: (13, 0))
    monkeypatch.setattr(driver, "_primary_context", driver._primary_context.__wrapped__)
    with pytest.raises(driver.DriverError, match=r"supports CUDA 12\.8, but NVRTC is 13\.0: update the driver"):
        driver.load.__wrapped__(None, 0, 0)
