"""Streams, threads, graphs, dependent launch and fallbacks."""

from functools import partial

import pytest
import torch
from attention.attention_inputs import indices, normal
from moe_oracle import check_moe, layer
from traps import (
    ON_GPU,
    assert_chain_holds,
    assert_repeat_together,
    captured,
    late_writer,
    on_new_thread,
    on_side_stream,
    replay_together,
)

import warploom as wl

pytestmark = ON_GPU
EACH_KIND = pytest.mark.parametrize("kind", ["route", "grouped_linear", "moe", "moe, many"])


def case(device, kind):
    """A function and its tensors by name, the first of which is floating-point and reaches the result."""
    if kind == "route":
        return lambda logits: torch.cat(wl.route(logits, 2), -1), {"logits": normal(device, 37, 8)}
    call = layer(device, 3000 if "many" in kind else 7)
    if kind == "grouped_linear":
        return wl.grouped_linear, {"x": call["x"], "weight": call["gate_up"], "ends": indices(device, range(8))}
    return wl.moe, call


@EACH_KIND
def test_runs_on_the_callers_stream_and_on_a_new_thread(device, kind):
    run, tensors = case(device, kind)
    expected = run(**tensors)
    got = on_side_stream(lambda: run(**tensors), next(iter(tensors.values())))
    assert torch.equal(got, expected) and torch.equal(on_new_thread(run, **tensors), expected)


@pytest.mark.parametrize("tokens", [7, 3000])
def test_the_same_bits_on_every_run_and_stream(device, tokens):
    assert_repeat_together([partial(wl.moe, **layer(device, tokens)) for _ in range(3)], 50)


@pytest.mark.parametrize("scheme", ["dense", "fp8"])
@pytest.mark.parametrize("tokens", [7, 3000])
def test_graphs_follow_changed_ids(device, scheme, tokens):
    calls = [layer(device, tokens, scheme=scheme) for _ in range(2)]
    graphs = [captured(lambda call=call: wl.moe(**call)) for call in calls]
    for low, high in (0, 8), (7, 8), (-1, 0), (-4, 8):
        for call in calls:
            call["ids"].random_(low, high)
        replay_together(graphs)
        for (_, got), call in zip(graphs, calls, strict=True):
            assert torch.equal(got, check_moe(**call))


@EACH_KIND
def test_waits_for_a_predecessor_that_signals_early(device, kind):
    run, tensors = case(device, kind)
    expected = run(**tensors)
    for name, target in tensors.items():
        write_late = late_writer(target)
        for _ in range(2):
            write_late()
            assert torch.equal(run(**tensors), expected), f"with {name} written late"


@pytest.mark.parametrize("tokens", [7, 3000])
def test_a_long_chain_equals_its_synchronised_steps(device, tokens):
    """Each layer routes by the last one's result, and is handed its scratch."""
    call, norm = layer(device, tokens), wl.Norm.rms(None, 1e-5)

    def chain(pause):
        h = call["x"]
        for _ in range(40):
            h = wl.moe(norm(h), call["gate_up"], call["down"], *wl.route(h[:, :8], 2))
            pause()
        return h

    assert_chain_holds(chain)


def test_runs_in_a_compute_group(device):
    call = layer(device, 4096, count=16, top_k=8)
    torch.cuda.synchronize()
    with torch.cuda.stream(wl.compute_groups([16])[0].stream):
        check_moe(**call)


@pytest.mark.parametrize(
    ("reason", "sizes"),
    [
        ("x is torch.float32", {"dtype": torch.float32}),
        ("1025 experts", {"count": 1025, "hidden": 8, "inner": 8}),
        ("block scales and has an I of 64", {"scheme": "fp8 blocks", "inner": 64}),
    ],
)
def test_a_fallback_is_reported(device, lenient, monkeypatch, reason, sizes):
    call, before = layer(device, 5, **sizes), wl.stats()
    with pytest.warns(wl.FallbackWarning, match=reason):
        got = wl.moe(**call)
    assert (wl.stats().launches, wl.stats().fallbacks) == (before.launches, before.fallbacks + 1)
    on_host = wl.moe(**{name: item.to("cpu") for name, item in call.items()})
    torch.testing.assert_close(got.cpu(), on_host, atol=2**-6, rtol=2**-6)
    monkeypatch.setenv("WARPLOOM_STRICT", "1")
    with pytest.raises(wl.FallbackError, match=reason):
        wl.moe(**call)


@pytest.mark.parametrize("operator", ["route", "grouped_linear", "moe"])
def test_a_disabled_operator_launches_nothing_and_can_be_captured(device, operator):
    run, tensors = case(device, operator)
    expected, before = run(**tensors), wl.stats()
    wl.configure(disable=[operator])
    try:
        eager = run(**tensors)
        graph, got = captured(lambda: run(**tensors))
    finally:
        wl.configure(disable=())
    graph.replay()
    torch.testing.assert_close((eager, got), (expected, expected), atol=2**-6, rtol=2**-6)
    assert wl.stats() == before
