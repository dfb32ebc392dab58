"""Streams, threads, graphs, dependent launch, fallbacks and offsets past 2^31."""

from functools import partial

import pytest
import torch
from attention_inputs import BF, dense, indices, normal, paged, random_ranges, rms_pair, rope
from attention_oracle import assert_same_bits, check_attention, check_paged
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
KINDS = ["dense, few", "dense, many", "single", "packed", "append", "rope"]
EACH_KIND = pytest.mark.parametrize("kind", KINDS)


def appended(k, v, k_pages, v_pages, slots):
    wl.append_kv(k, v, k_pages, v_pages, slots)
    return k_pages.clone()


def case(device, kind):
    """A function and its tensors by name, the first of which reaches the result. Long sequences need scratch."""
    if kind.startswith("dense"):
        queries = 1 if kind == "dense, few" else 200
        tensors = dict(zip("qkv", dense(device, queries, 3000), strict=True))
        tensors["key_range"] = random_ranges(device, 2, queries, 3000)
        tensors["key_range"][:, 0, 0], tensors["key_range"][:, 0, 1] = 5, 2900
        return lambda **t: wl.attention(**t, return_lse=True)[0], tensors
    if kind == "append":
        tensors = {name: normal(device, 20, 2, 64) for name in "kv"}
        tensors |= {name: normal(device, 4, 16, 2, 64) for name in ("k_pages", "v_pages")}
        return appended, tensors | {"slots": indices(device, torch.randperm(64)[:20])}
    if kind == "rope":
        tensors = {"x": normal(device, 20, 2, 64), "positions": indices(device, torch.randperm(20))}
        return rope(device, 20, 64), tensors
    return wl.paged_attention, paged(device, [6000, 70, 300], None if kind == "single" else [1, 2, 200], append=True)


@EACH_KIND
def test_runs_on_the_callers_stream(device, kind):
    run, tensors = case(device, kind)
    expected = run(**tensors)
    assert_same_bits(on_side_stream(lambda: run(**tensors), next(iter(tensors.values()))), expected)


@EACH_KIND
def test_runs_as_a_new_threads_first_action(device, kind):
    run, tensors = case(device, kind)
    expected = run(**tensors)
    assert_same_bits(on_new_thread(run, **tensors), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(device):
    q, k, v = dense(device, 1, 2048)
    assert_same_bits(wl.attention(*(t.to("cuda:1") for t in (q, k, v))).to(device), wl.attention(q, k, v))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("kind", KINDS[:4])
def test_threads_and_streams_share_nothing(device, kind):
    cases = [case(device, kind) for _ in range(3)]
    assert_repeat_together([partial(run, **tensors) for run, tensors in cases], 100)


@EACH_KIND
def test_graphs_replay_together_and_read_their_inputs_live(device, kind):
    cases = [case(device, kind) for _ in range(2)]
    graphs = [captured(lambda run=run, tensors=tensors: run(**tensors)) for run, tensors in cases]
    for _, tensors in cases:
        next(iter(tensors.values())).normal_()
    replay_together(graphs)
    for (_, got), (run, tensors) in zip(graphs, cases, strict=True):
        assert_same_bits(got, run(**tensors))


@pytest.mark.parametrize("packed", [False, True], ids=["single", "packed"])
def test_a_graph_follows_changed_lengths_and_tables(device, packed):
    steps = [([9000, 9000, 9000], [100, 100, 100]), ([1, 8999, 0], [1, 1, 0]), ([300, 17, 4000], [280, 17, 3]),
             ([0, 0, 0], [0, 0, 0]), ([5000, 64, 129], [1, 64, 129])]  # fmt: skip
    options = {"qk_norm": rms_pair(device, 64), "rope": rope(device, 9000, 64)}
    call = paged(device, steps[0][0], steps[0][1] if packed else None, append=True)
    graph, got = captured(lambda: wl.paged_attention(**call, **options))
    for lengths, counts in steps:
        fresh = paged(device, lengths, counts if packed else None, append=True, padding=(0, 300 - sum(counts)))
        for name, tensor in fresh.items():
            call[name][tuple(map(slice, tensor.shape))] = tensor
        graph.replay()
        eager = call | {name: call[name].clone() for name in ("k_pages", "v_pages")}
        assert_same_bits(got, check_paged(**eager, **options))
        assert_same_bits(call["k_pages"], eager["k_pages"])


@EACH_KIND
def test_waits_for_a_predecessor_that_signals_early(device, kind):
    run, tensors = case(device, kind)
    expected = run(**tensors)
    for name, target in tensors.items():
        if kind == "append":  # so that a write that comes too early, or never, shows
            tensors["k_pages"].flatten(0, 1)[tensors["slots"]] = 0
        write_late = late_writer(target)
        for _ in range(2):
            write_late()
            assert_same_bits(run(**tensors), expected, f"with {name} written late")


@pytest.mark.parametrize("counts", [None, [1, 2, 200]], ids=["single", "packed"])
def test_a_long_chain_equals_its_synchronised_steps(device, counts):
    """Each step reads the last one's result and overwrites its keys, and may be handed its scratch."""
    call, turn = paged(device, [6000, 70, 300], counts, append=True), rope(device, 6000, 64)

    def chain(pause):
        h = call["q"]
        for _ in range(60):
            h = wl.paged_attention(**call | {"q": h, "k": h[:, 2:]}, rope=turn, scale=4.0)
            pause()
        return h

    assert_chain_holds(chain)


@pytest.mark.parametrize(
    ("reason", "geometry"), [("q is torch.float32", {"dtype": torch.float32}), ("head size is 20", {"dim": 20})]
)
def test_a_fallback_is_counted_and_can_be_captured(device, lenient, monkeypatch, reason, geometry):
    inputs, call = dense(device, 5, 9, **geometry), paged(device, [30, 7], [9, 1], append=True, **geometry)
    before = wl.stats()

    def both():
        return wl.attention(*inputs, causal=True), wl.paged_attention(**call)

    with pytest.warns(wl.FallbackWarning, match=reason) as warned:
        expected = both()
        graph, got = captured(both)
    graph.replay()
    torch.testing.assert_close(got, expected)
    assert sum(item.category is wl.FallbackWarning for item in warned) == 2
    assert (wl.stats().launches, wl.stats().fallbacks) == (before.launches, before.fallbacks + 4)
    monkeypatch.setenv("WARPLOOM_STRICT", "1")
    with pytest.raises(wl.FallbackError, match="v's head size is 8"):
        q, k, v = dense(device, 5, 9)
        wl.attention(q, k, v[..., :8])


@pytest.mark.parametrize(
    ("kind", "operator"),
    [("dense, few", "attention"), ("single", "paged_attention"), ("append", "append_kv"), ("rope", "rope")],
)
def test_a_disabled_operator_launches_nothing(device, kind, operator):
    run, tensors = case(device, kind)
    expected, before = run(**tensors), wl.stats()
    wl.configure(disable=[operator])
    try:
        torch.testing.assert_close(run(**tensors), expected, atol=2**-6, rtol=2**-6)
    finally:
        wl.configure(disable=())
    assert wl.stats() == before


@pytest.mark.heavy
def test_rows_past_two_to_the_31(device):
    tokens, tail = 131400, slice(-300, None)
    q, k, v = torch.randn(tokens, 16384, dtype=BF, device=device)[:, :512].view(tokens, 8, 64).split([4, 2, 2], 1)
    for counts in [1, 1], [100, 200]:
        call = paged(device, [150, 300], counts, append=True)
        small = {name: t[-sum(counts) :].contiguous() for name, t in zip("qkv", (q, k, v), strict=True)}
        pages = {name: call[name].clone() for name in ("k_pages", "v_pages")}
        starts = call["query_starts"] + tokens - sum(counts)
        got = wl.paged_attention(**call | pages | {"q": q, "k": k, "v": v, "query_starts": starts})[-sum(counts) :]
        torch.testing.assert_close(got, check_paged(**call | small), atol=2**-6, rtol=2**-6)
        assert_same_bits(pages["v_pages"], call["v_pages"])

    turn, positions = rope(device, 9, 64), torch.arange(tokens, device=device) % 9
    assert_same_bits(turn(q, positions)[tail], turn(q[tail], positions[tail]))

    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    expected = check_attention(q[:, :, tail], k[:, :, -400:], v[:, :, -400:], causal=True, window=64)
    for queries in 1, tokens:
        got = wl.attention(q[:, :, -queries:], k, v, causal=True, window=64)[:, :, tail]
        torch.testing.assert_close(got, expected[:, :, -got.shape[2] :], atol=2**-6, rtol=2**-6)
    wide = wl.attention(*(t.expand(65, -1, -1, -1) for t in (q, k, v)), causal=True, window=64)
    torch.testing.assert_close(wide[-1:, :, tail], expected, atol=2**-6, rtol=2**-6)


@pytest.mark.heavy
def test_a_page_past_two_to_the_31(device):
    far, pages = (
        131072,
        {name: torch.empty(131073, 16, 8, 128, dtype=BF, device=device) for name in ("k_pages", "v_pages")},
    )
    for counts in None, [16]:
        call = paged(device, [16], counts, kv_heads=8, ratio=7, dim=128, append=True, spare_columns=0)
        page = call["page_table"].item()
        for name, cache in pages.items():
            cache[far] = call[name][page]
        assert_same_bits(
            wl.paged_attention(**call | pages | {"page_table": indices(device, [[far]])}), check_paged(**call)
        )
        assert_same_bits(pages["k_pages"][far], call["k_pages"][page])
    wl.append_kv(call["v"], call["k"], *pages.values(), indices(device, range(16 * far, 16 * far + 16)))
    assert_same_bits(pages["k_pages"][far], call["v"])
