"""Streams, threads, graphs and dependent launch."""

import gc
from functools import partial

import pytest
import torch
from oracle import check_linear
from traps import (
    assert_chain_holds,
    assert_repeat_together,
    captured,
    fenced,
    late_writer,
    on_new_thread,
    on_side_stream,
    replay_together,
)

import warploom as wl

pytestmark = pytest.mark.gpu
ROWS = pytest.mark.parametrize("m", [1, 300])


def layer(n=128, k=16384):
    """Splits K, and with many rows also needs scratch for the normalised x."""
    weight, norm = fenced(n, k, scale=k**-0.5), wl.Norm.rms(fenced(k), 1e-5)
    return lambda x, **options: wl.linear(x, weight, norm=norm, **options)


@ROWS
def test_runs_on_the_callers_stream(m):
    run, x = layer(), fenced(m, 16384)
    assert torch.equal(run(x), on_side_stream(lambda: run(x), x))


@ROWS
def test_runs_as_a_new_threads_first_action(m):
    x, weight, out, norm = fenced(m, 128), fenced(128, 128), fenced(m, 128), wl.Norm.rms(None, 1e-5)
    expected = wl.linear(x, weight)
    assert torch.equal(on_new_thread(wl.linear, x, weight, out=out), expected)
    assert torch.equal(on_new_thread(norm, x), norm(x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    check_linear(fenced(40, 64, device="cuda:1"), fenced(64, 64, device="cuda:1"))
    assert torch.cuda.current_device() == 0


@ROWS
def test_threads_and_streams_share_nothing(m):
    run = layer()
    assert_repeat_together([partial(run, fenced(m, 16384)) for _ in range(4)], 100)


@ROWS
def test_graphs_replay_together_and_outlive_threads_and_siblings(m):
    run, inputs = layer(), [fenced(m, 16384) for _ in range(3)]
    run(inputs[0])
    graphs = [on_new_thread(captured, run, x) for x in inputs]
    del graphs[0], inputs[0]
    run(fenced(900, 16384))
    gc.collect()
    torch.cuda.empty_cache()
    canaries = [torch.ones(2**size, device="cuda") for size in range(8, 24)]
    expected = [run(x.normal_()) for x in inputs]
    replay_together(graphs)
    assert all(torch.equal(got, right) for (_, got), right in zip(graphs, expected, strict=True))
    assert all(canary.eq(1).all() for canary in canaries)


@ROWS
def test_a_first_call_may_be_captured_and_reads_weights_live(m):
    x, weight = fenced(m, 64), fenced(64, 64)

    def unseen(x):
        return wl.linear(x, weight, epilogue=lambda h: h.neg().floor().neg().ceil())

    graph, got = captured(unseen, x)
    weight.data.copy_(fenced(64, 64))
    graph.replay()
    assert torch.equal(got, unseen(x))


@pytest.mark.parametrize("m", [2, 150])
@pytest.mark.parametrize("late", ["x", "weight", "unaligned weight", "bias", "gain", "residual"])
@pytest.mark.parametrize("normed", [False, True])
def test_waits_for_a_predecessor_that_signals_early(m, late, normed):
    shapes = {"x": (m, 256), "weight": (64, 256), "bias": (64,), "gain": (256,), "residual": (m, 64)}
    t = {name: fenced(*shape, shift=late == f"unaligned {name}") for name, shape in shapes.items()}
    norm = wl.Norm.rms(t["gain"], 1e-5) if normed else None

    def run():
        return wl.linear(
            t["x"], t["weight"], t["bias"], norm=norm, residual=t["residual"], constant_weight="weight" not in late
        )

    expected, write_late = run(), late_writer(t[late.split()[-1]])
    for _ in range(3):
        write_late()
        assert torch.equal(run(), expected)


@pytest.mark.parametrize("m", [1, 16, 64, 520])
def test_a_long_chain_equals_its_synchronised_steps(m):
    weights = [fenced(1024, 1024, scale=1 / 32) for _ in range(4)]
    norm, start = wl.Norm.rms(None, 1e-5), fenced(m, 1024)

    def chain(pause):
        h = start.clone()
        for step in range(100):
            inner = wl.linear(h, weights[step % 4], norm=norm, constant_weight=step % 2 == 0)
            pause()
            wl.linear(inner, weights[step % 3], residual=h, out=h, constant_weight=True)
            pause()
        return h

    assert_chain_holds(chain)


def test_fp32_falls_back_with_one_warning_or_raises_when_strict(lenient, monkeypatch):
    x, before = torch.randn(4, 8, device="cuda"), wl.stats()
    with pytest.warns(wl.FallbackWarning, match="float32") as warned:
        results = [wl.linear(x, x) for _ in range(2)]
    assert len(warned) == 1
    assert wl.stats().fallbacks == before.fallbacks + 2
    torch.testing.assert_close(results[0], x @ x.T)
    monkeypatch.setenv("WARPLOOM_STRICT", "1")
    with pytest.raises(wl.FallbackError, match="float32"):
        wl.linear(x, x)


def test_a_lazily_negated_view_keeps_its_sign(lenient):
    x, z = fenced(8, 64).zero_(), torch.randn(8, 8, dtype=torch.complex64, device="cuda")
    assert torch.equal(wl.linear(x, x, residual=z.imag, out_dtype=torch.float32), z.imag)
    with pytest.warns(wl.FallbackWarning, match="negated view"):
        assert torch.equal(wl.linear(x, x, residual=z.conj().imag, out_dtype=torch.float32), -z.imag)


def test_a_disabled_operator_launches_nothing():
    x = fenced(8, 64)
    expected, before = wl.linear(x, x), wl.stats()
    wl.configure(disable=["linear"])
    try:
        torch.testing.assert_close(wl.linear(x, x), expected)
    finally:
        wl.configure(disable=())
    assert wl.stats() == before


def test_bad_input_after_a_good_call_launches_nothing():
    x, weight = fenced(64, 64), fenced(64, 64)
    wl.linear(x, weight, out=fenced(64, 64))
    before = wl.stats()
    with pytest.raises(ValueError, match="out overlaps x"):
        wl.linear(x, weight, out=x)
    with pytest.raises(ValueError, match="weight is on cpu"):
        wl.linear(x, weight.cpu())
    assert wl.stats() == before
    check_linear(x, weight)
