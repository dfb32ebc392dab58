"""warploom's kernels write memory without passing through PyTorch's dispatcher."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from traps import fenced

import warploom as wl
from warploom.cudagraphs.padding import Probe
from warploom.ops import dispatch, fallback
from warploom.patching.quantized import convert
from warploom.runtime import alarm, launch
from warploom.runtime.target import H100


@pytest.fixture(autouse=True)
def planned(device, captures, monkeypatch):
    """On the CPU, calls are planned as for a GPU."""
    if device == "cpu":
        has_kernel, on_gpu = fallback.has_kernel, SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16)
        monkeypatch.setattr(fallback, "unsupported", lambda _: None)
        monkeypatch.setattr(fallback, "has_kernel", lambda op, x, *rest, **more: has_kernel(op, on_gpu, *rest, **more))
        monkeypatch.setattr(dispatch, "describe", lambda _: H100)
        monkeypatch.setattr(dispatch, "_cache", launch.RunnerCache())


@pytest.mark.parametrize("operator", ["append_kv", "linear"])
def test_a_write_to_outside_state_is_refused_and_undone(device, monkeypatch, operator):
    """A padding row's slot is 0, where another sequence lives."""
    pages, weight = fenced(2, 4, 16, 2, 64, device=device), fenced(64, 64, device=device)
    kept, memory = pages.clone(), pages.untyped_storage()
    if device == "cpu":  # a launch clears the pages through NumPy
        unseen = torch.empty(0, dtype=torch.uint8).set_(memory).numpy()

        def run(runner, addresses, numbers, out):
            return torch.zeros(runner.result[0]) if out is None else unseen.fill(0)

        monkeypatch.setattr(launch.Runner, "run", run)
        monkeypatch.setattr(alarm.Alarm, "address", lambda *_: 0)

    def function(k, slots):
        if operator == "append_kv":
            wl.append_kv(k, k, pages[0], pages[1], slots)
        else:
            wl.linear(k[:, 0], weight, out=pages.view(-1, 64)[: len(k)])
        return k + 1

    with pytest.raises(RuntimeError, match="writes to a tensor that it did not make"):
        wl.graphed(function)(fenced(3, 2, 64, device=device), torch.arange(5, 8, device=device))
    assert torch.equal(pages, kept)


def test_a_steady_probe_runs_references_and_leaves_the_kernels_in_place(device, monkeypatch):
    x, launched = torch.ones(4, 64, dtype=torch.bfloat16, device=device), []
    monkeypatch.setattr(launch.Runner, "run", lambda *_: launched.append(1))
    wl.linear(x, x)
    with Probe(steady=True):
        assert (wl.linear(x, x) == 64).all() and len(launched) == 1
    wl.linear(x, x)
    assert len(launched) == 2


@pytest.fixture
def quantised(device):
    layer = torch.nn.Linear(64, 64, device=device, dtype=torch.half)
    convert(layer, "w8a16")
    return layer


def test_a_write_to_a_quantised_weight_is_refused_and_undone(device, captures, quantised):
    before, other = quantised.weight.clone(), copy.deepcopy(quantised)
    other.load_state_dict({"weight": torch.ones_like(before)}, strict=False)
    run = wl.graphed(lambda x: x @ quantised.weight.copy_(other.weight), watch=[])
    with pytest.raises(RuntimeError, match="writes to a tensor that it did not make"):
        run(before[:1])
    assert torch.equal(quantised.weight, before)


def test_a_graph_keeps_an_unwatched_quantised_weight_that_it_reads(device, captures, quantised):
    x, run = torch.randn(1, 64, device=device).half(), wl.graphed(lambda x: x @ quantised.weight, watch=[])
    wanted, values = run(x), weakref.ref(quantised.weight.part0)
    quantised.weight = None
    assert values() is not None and torch.equal(run(x), wanted)
