"""wl.gated_delta_net's results and states, against the recurrence in fp64."""

import math

import pytest
import torch
from delta_oracle import check, expected, layer
from traps import ON_GPU, assert_accurate, assert_chain_holds, fenced, poisoned

import warploom as wl

MIXED = [1, 70, 0, 2, 1, 32, 33, 3]
INPUTS, POOLS = ("q", "k", "v", "gate", "a", "b"), ("conv_state", "state")


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"grouped": True},
        {"dtype": torch.float16},
        {"heads": (3, 3), "dims": (64, 32), "width": 3},
        {"heads": (1, 8), "dims": (16, 16), "width": 2},
    ],
    ids=str,
)
def test_prompts_and_single_tokens_in_one_batch(device, shape):
    check(layer(device, MIXED, **shape))
    check(layer(device, [1] * 5, ragged=False, **shape))


def test_the_reference_is_the_recurrence():
    call = layer("cpu", [150, 1, 5], dims=(24, 10), width=5, dtype=torch.float64)
    exact = expected(call, torch.float64)
    got = wl.gated_delta_net(**call), call["conv_state"], call["state"]
    torch.testing.assert_close(got, exact, rtol=1e-9, atol=1e-9, equal_nan=True)


@ON_GPU
def test_more_work_than_blocks(device):
    check(layer(device, [700, *[1, 1, 0, 5] * 20, 300], heads=(16, 2)))
    check(layer(device, [1] * 40, heads=(16, 2), ragged=False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("keys", ["random", "one", "two", "nearly one"])
@pytest.mark.parametrize("decay", ["none", "strong", "bursts"])
def test_repeated_keys_and_strong_decays(device, dtype, keys, decay):
    """Each write then undoes the last, and a sum of rounded corrections would be far from their true sum."""
    call = layer(device, [300 if device == "cuda" else 70], dtype=dtype, heads=(2 if device == "cuda" else 1, 2))
    q, k, a, b = (call[name] for name in "qkab")
    if keys != "random":
        period = 2 if keys == "two" else 1
        k.copy_(k[torch.arange(len(k)) % period] + 0.02 * (keys == "nearly one") * torch.randn_like(k))
    q.copy_(k), call["conv_weights"][0].copy_(call["conv_weights"][1])
    b[:, ::2] = 9
    call["a_log"].fill_(-30 if decay == "none" else 3)
    if decay == "bursts":
        a.fill_(-12)[5::19] = 3000
    check(call)


def test_a_prompt_in_pieces_and_then_token_by_token(device):
    call = layer(device, [90])
    stock, exact = (expected(call, dtype)[0] for dtype in (torch.bfloat16, torch.float64))
    pieces = []
    for piece in zip(*(call[name].split([2, 41, 1, 43, 1, 1, 1]) for name in INPUTS), strict=True):
        starts = torch.tensor([0, len(piece[0])], device=device) if len(piece[0]) > 1 else None
        pieces.append(
            wl.gated_delta_net(**call | dict(zip(INPUTS, piece, strict=True), query_starts=starts, sources=None))
        )
    assert_accurate(torch.cat(pieces), stock, exact)


def test_sequences_fork_from_a_slot_that_stays_as_it_is(device):
    call = layer(device, [40, 1, 2, 0])
    call["sources"][:] = call["slots"][3]
    check(call)


@pytest.mark.parametrize("ragged", [False, True])
def test_padding_gives_zeros_whatever_it_holds(device, ragged):
    call = layer(device, [3, 37, 1, 1, 35, 4] if ragged else [1] * 6, ragged=ragged)
    call["slots"][[2, 4]] = -1
    if ragged:
        call |= {name: call[name][1:-1] for name in ("slots", "sources", "query_starts")}
    padding = [0, 1, 2, 40, *range(42, 81)] if ragged else [2, 4]
    for name in INPUTS:
        call[name][padding] = math.nan
    assert not check(call)[padding].any()


def test_a_nan_stays_in_its_sequence(device):
    call = layer(device, [33, 5, 1, 40])
    pools = {name: call[name].clone() for name in POOLS}
    clean = wl.gated_delta_net(**call | pools)
    for name in INPUTS:
        call[name][33:39] = math.nan
    got = wl.gated_delta_net(**call)
    assert got[33:39].isnan().all() and torch.equal(got[:33], clean[:33]) and torch.equal(got[39:], clean[39:])


def test_any_strides(device):
    call = layer(device, MIXED)
    for name in "q", "a", "gate":
        call[name] = call[name].transpose(0, -1).contiguous().transpose(0, -1)
    call["v"] = fenced(*call["v"].shape, device=device, shift=1)
    call["conv_weights"] = [weight.T.contiguous().T for weight in call["conv_weights"]]
    for name in "a_log", "dt_bias", "slots", "sources", "query_starts", *POOLS:
        call[name] = call[name].repeat_interleave(2, 0)[::2]
    check(call)


def test_no_tokens_and_no_sequences(device):
    assert check(layer(device, [0, 0])).shape == (0, 4, 128)
    call = layer(device, [9])
    assert not check(call | {name: call[name][1:] for name in ("slots", "sources", "query_starts")}).any()


@ON_GPU
@pytest.mark.parametrize(
    ("name", "value", "spoilt"),
    [
        ("slots", 5, slice(40, 41)),
        ("sources", 2**31 - 1, slice(40, 41)),
        ("query_starts", 2**40, slice(None)),
        ("query_starts", -1, slice(None)),
    ],
)
def test_a_bad_index_gives_nan_and_writes_no_state(device, name, value, spoilt):
    call = layer(device, [40, 1, 7])
    slot, before = int(call["slots"][1]), call["state"].clone()
    call[name][1] = value
    with poisoned():
        got = wl.gated_delta_net(**call)
    assert got[spoilt].isnan().all() and got.isnan().sum() == got[spoilt].numel()
    assert torch.equal(call["state"][slot], before[slot])


@ON_GPU
def test_calls_in_a_row_and_in_a_graph_keep_their_order(device):
    calls = layer(device, [200, 1, 50]), layer(device, [1] * 3, ragged=False)

    def chain(pause):
        shared = {name: calls[0][name].clone() for name in POOLS} | {"slots": calls[0]["slots"], "sources": None}
        results = [wl.gated_delta_net(**calls[0] | shared | {"sources": calls[0]["sources"]})]
        for index in 1, 1, 0, 0, 1:
            pause()
            results.append(wl.gated_delta_net(**calls[index] | shared))
        return torch.cat(results)

    assert_chain_holds(chain)


@ON_GPU
def test_a_graph_reads_its_batch_from_the_device(device):
    call, graph = layer(device, [60, 1, 9]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = wl.gated_delta_net(**call)
    call["query_starts"].copy_(torch.tensor([0, 1, 45, 46]))
    stock, exact = (expected(call, dtype)[0] for dtype in (torch.bfloat16, torch.float64))
    graph.replay()
    assert_accurate(got, stock, exact)
