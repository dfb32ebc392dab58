"""What is refused, and what is done without, on a driver that lacks something. Its version is a stand-in."""

from types import SimpleNamespace

import pytest
import torch

import warploom as wl
from warploom.runtime import driver


def pretend(monkeypatch, version):
    monkeypatch.setattr(driver, "_version", lambda: version)


def test_compute_groups_name_the_driver_that_they_need(monkeypatch):
    pretend(monkeypatch, (12, 4))
    with pytest.raises(RuntimeError, match=r"compute groups need a driver for CUDA 12\.5 .* supports 12\.4"):
        driver.split_sms(0, 2, 8)


@pytest.mark.parametrize(("version", "allowed"), [((12, 2), 0), ((12, 3), 1), ((13, 0), 1)])
def test_launches_are_dependent_only_where_a_graph_can_hold_that(version, allowed, monkeypatch):
    pretend(monkeypatch, version)
    launch = SimpleNamespace(cluster_blocks=1, threads=128, shared_bytes=0, cooperative=False)
    config = driver.launch_config(launch, 1, 0)
    assert [each.value.programmaticStreamSerializationAllowed for each in config.attrs] == [allowed]


@pytest.mark.gpu
def test_a_chain_of_kernels_is_right_without_dependent_launch(monkeypatch):
    x, order = torch.randn(72, 136, device="cuda").half(), torch.randperm(136, device="cuda")
    weight = torch.eye(136, device="cuda").half()[order]
    wl.linear(x, weight)
    pretend(monkeypatch, (12, 2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):  # so it is configured anew
        result = wl.linear(wl.linear(x, weight), weight)
    graph.replay()
    assert torch.equal(result, x[:, order][:, order])
