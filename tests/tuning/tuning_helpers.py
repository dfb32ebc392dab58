"""Layers on meta tensors, and the plans that they get."""

import pytest
import torch

import warploom as wl
from warploom.ops.linear.plan import describe_problem, record_calls
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100

CARD = H100._replace(name="NVIDIA H100 80GB HBM3")  # as the driver names it


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.delenv("WARPLOOM_TUNING", raising=False)
        patch.setenv("WARPLOOM_CACHE", str(tmp_path))
        wl.configure()
        yield
    monkeypatch.undo()
    wl.configure()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


LAYERS = {
    "plain": lambda m, n, k: wl.linear(empty(m, k), empty(n, k)),
    "transposed residual": lambda m, n, k: wl.linear(empty(m, k), empty(k, n).T, empty(n), residual=empty(m, n)),
    "swiglu": lambda m, n, k: wl.linear(
        empty(m, k), (empty(n, k), empty(n, k)), norm=wl.Norm.rms(empty(k), 1e-5), activation="silu", gated=True
    ),
    "unaligned": lambda m, n, k: wl.linear(empty(m, k + 2)[:, 1:], empty(n + 1, k + 1), out_dtype=torch.float32),
    "blocks": lambda m, n, k: wl.linear(
        empty(2, m + 1, k)[:, :m], (empty(n, k), empty(64, k)), norm=wl.Norm.layer(empty(k), empty(k), 1e-5), scale=0.5
    ),
}


def call_of(layer, *sizes):
    with dry_run(CARD, every_size=False), record_calls() as calls:
        LAYERS[layer](*sizes)
    return calls[0]


def problem_of(layer, *sizes):
    return describe_problem(call_of(layer, *sizes))
