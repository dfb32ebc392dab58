"""Streams, threads, graphs, crowded cards, waits that run out, and fallbacks."""

import pytest
import torch
from lstm_oracle import check, flat, normal, packed, pair, same
from traps import assert_repeat_together, captured, on_new_thread, on_side_stream, replay_together

import warploom as wl
from warploom.ops import dispatch
from warploom.ops.lstm import api
from warploom.pipeline import StuckError
from warploom.runtime.launch import RunnerCache

pytestmark = pytest.mark.gpu


def filling_the_card():
    stock, ours = pair("cuda", 64, 1024)
    return stock, ours, normal(stock, 30, 64, 64)


def test_runs_on_the_callers_stream_and_on_a_new_thread():
    _, ours, x = filling_the_card()
    expected = ours(x)
    assert same(on_side_stream(lambda: ours(x), x), expected) and same(on_new_thread(ours, x), expected)


def test_streams_that_each_want_every_sm_beside_one_that_is_busy():
    _, ours, x = filling_the_card()
    square, other = torch.randn(4096, 4096, device="cuda", dtype=torch.float16), -x

    def keep_busy():
        for _ in range(100):
            square @ square

    assert_repeat_together([lambda: ours(x)[0], lambda: ours(other)[0]], 30, beside=keep_busy)


@pytest.mark.parametrize("resident", [True, False])
def test_graphs_replay_together_even_if_capture_made_the_first_call(monkeypatch, resident):
    monkeypatch.setattr(api._GAVE_UP, "_words", {})
    monkeypatch.setattr(dispatch, "_cache", RunnerCache())
    if not resident:
        monkeypatch.setattr(api, "choose", lambda sizes, device: None)
    stock, ours = pair("cuda", 64, 64, num_layers=2, bidirectional=True)
    inputs = normal(stock, 9, 5, 64), packed(stock, [4, 9, 1])
    graphs = [captured(ours, x) for x in inputs]
    for _ in range(3):
        for x in inputs:
            x.data.normal_()
        replay_together(graphs)
        assert all(same(got, ours(x)) for (_, got), x in zip(graphs, inputs, strict=True))


@pytest.mark.parametrize("hidden", [64, 1024], ids=["fits", "does not fit"])
def test_runs_in_a_compute_group(hidden):
    stock, ours = pair("cuda", 64, hidden, bidirectional=True)
    x = normal(stock, 9, 21, 64)
    whole = check(stock, ours, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(wl.compute_groups([16])[0].stream):
        got = ours(x)
    torch.cuda.synchronize()
    torch.testing.assert_close(got, whole, rtol=2**-9, atol=2**-9)


def test_a_wait_that_runs_out_spoils_the_result_and_is_reported(monkeypatch):
    _, ours, x = filling_the_card()
    expected = ours(x)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "_cache", RunnerCache())
        patch.setattr("warploom.ops.lstm.plan.MOST_POLLS", -1)
        y, h, c = flat(ours(x))
    assert torch.equal(y[0], expected[0][0]) and all(part.isnan().all() for part in (y[1:], h, c))
    with pytest.raises(StuckError, match=r"earlier call .* LSTM gave up"):
        ours(x)
    assert same(ours(x), expected)


def test_fp32_is_a_reported_fallback(lenient):
    stock, ours = pair("cuda", 8, 8, torch.float32)
    x, before = normal(stock, 3, 2, 8), wl.stats()
    with pytest.warns(wl.FallbackWarning) as warned:
        got = ours(x)
    assert any("lstm has no kernel for this call: input is torch.float32" in str(each.message) for each in warned)
    assert wl.stats().launches == before.launches
    torch.testing.assert_close(got, stock.cpu()(x.cpu()), check_device=False)
