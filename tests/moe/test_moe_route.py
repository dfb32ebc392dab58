"""wl.route."""

import math

import pytest
import torch
from attention.attention_inputs import BF, HALF, LAYOUTS, normal, place

import warploom as wl


def check_route(logits, top_k, renormalize=True):
    before = wl.stats()
    ids, weights = wl.route(logits, top_k, renormalize=renormalize)
    assert wl.stats().launches - before.launches == logits.is_cuda
    rows = logits.reshape(-1, logits.shape[-1]).tolist()
    best = [sorted(range(len(row)), key=lambda expert: (-row[expert], expert))[:top_k] for row in rows]
    assert ids.shape == (*logits.shape[:-1], top_k) and ids.view(-1, top_k).tolist() == best
    exact = logits.double().softmax(-1).gather(-1, ids)
    exact = exact / exact.sum(-1, keepdim=True) if renormalize else exact
    assert (ids.dtype, weights.dtype) == (torch.int64, torch.float32) and weights.is_contiguous()
    torch.testing.assert_close(weights, exact.float(), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("experts", "top_k", "dtype", "renormalize"),
    [(1, 1, BF, True), (8, 2, BF, True), (60, 4, HALF, False), (128, 8, BF, True), (100, 100, torch.float32, False),
     (1024, 40, BF, True)],
    ids=str,
)  # fmt: skip
def test_against_a_sort(device, experts, top_k, dtype, renormalize):
    for tokens in 1, 37:
        check_route(normal(device, tokens, experts, dtype=dtype, scale=3), top_k, renormalize)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    check_route(place(normal(device, 3, 5, 8), layout), 2)


def test_ties_go_to_the_lowest_id(device):
    logits = torch.randint(-1, 2, (40, 128), device=device).to(BF)
    logits[0], logits[1], logits[2], logits[3] = 0, -0.0, -math.inf, -3e38
    logits[1, 1::2], logits[2, 77] = 0, 1
    check_route(logits, 8)


def test_experts_whose_weights_underflow_keep_their_order(device):
    check_route(torch.tensor([[0, 3e4, 1e4, -3e4, 2e4, 0, 0, 0]], dtype=BF, device=device), 4)


def test_a_nan_spoils_only_its_own_row_and_no_id(device):
    clean = normal(device, 5, 128)
    logits = clean.clone()
    logits[1], logits[2, 5], logits[3], logits[4, 9] = math.nan, -math.nan, -math.inf, math.inf
    (ids, weights), expected = wl.route(logits, 8), wl.route(clean, 8)
    assert torch.equal(ids[0], expected[0][0]) and torch.equal(weights[0], expected[1][0])
    assert weights[1:].isnan().all() and ids[1].tolist() == ids[3].tolist() == list(range(8))
    assert all(len(set(row) & set(range(128))) == 8 for row in ids.tolist())
    assert 5 not in ids[2] and ids[4, 0] == 9


@pytest.mark.parametrize(
    ("experts", "top_k", "score", "biased", "groups", "renormalize"),
    [(256, 8, "sigmoid", True, (8, 4, 2), True), (160, 6, "softmax", False, (8, 3, 1), False),
     (33, 5, "sigmoid", False, (1, 1, 2), False), (12, 6, "softmax", True, (4, 2, 3), True)],
    ids=str,
)  # fmt: skip
def test_scores_biases_and_groups(device, experts, top_k, score, biased, groups, renormalize):
    """The biases are below zero, so a group that is left out must rank below that."""
    torch.manual_seed(0)
    logits, bias = torch.randn(37, experts), torch.rand(experts) / 8 - 2 if biased else torch.zeros(experts)
    options = dict(zip(("groups", "top_groups", "group_top"), groups, strict=True), renormalize=renormalize)
    given = place(bias.to(device)) if biased else None
    ids, weights = wl.route(place(logits.to(device)), top_k, score=score, bias=given, scale=2.5, **options)
    scores = logits.double().sigmoid() if score == "sigmoid" else logits.double().softmax(-1)
    size = experts // groups[0]
    for row, found in zip((scores + bias).tolist(), ids.tolist(), strict=True):
        merits = [sum(sorted(row[first : first + size])[-groups[2] :]) for first in range(0, experts, size)]
        allowed = [expert for expert in range(experts) if merits[expert // size] >= sorted(merits)[-groups[1]]]
        assert found == sorted(allowed, key=lambda expert: -row[expert])[:top_k]
    exact = scores.gather(-1, ids.cpu())
    exact = exact / exact.sum(-1, keepdim=True) if renormalize else exact
    torch.testing.assert_close(weights.cpu(), 2.5 * exact.float(), rtol=1e-5, atol=1e-9)


def test_sigmoids_that_are_nan_or_zero(device):
    logits, bias = normal(device, 3, 256), normal(device, 256, dtype=torch.float32)
    logits[0], logits[1, 200], logits[2] = math.nan, math.nan, -math.inf
    ids, weights = wl.route(logits, 8, score="sigmoid", bias=bias, groups=8, top_groups=4, group_top=2)
    assert all(len(set(row) & set(range(256))) == 8 for row in ids.tolist())
    assert weights[:2].isnan().all() and not weights[2].any()


def test_no_tokens(device):
    before = wl.stats()
    ids, weights = wl.route(torch.empty(0, 8, dtype=BF, device=device), 2)
    assert ids.shape == weights.shape == (0, 2) and wl.stats() == before
