"""The sampling operator: its reference against Transformers' rules, and its kernel against the reference."""

import math

import numpy as np
import pytest
import torch
from engine_helpers import DEVICES
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from warploom.ops.sample.api import sample
from warploom.ops.sample.choice import CHOICE, WORDS
from warploom.ops.splitmix import splitmix


def outcomes(logits, rows, seen=None):
    """rows: temperature, top-p, top-k, position and seed, and with `seen` the penalty and its bitmap."""
    packed = b"".join(CHOICE.pack(*row, *[0] * (7 - len(row))) for row in rows)
    choices = torch.frombuffer(bytearray(packed), dtype=torch.int32).view(-1, WORDS).to(logits.device)
    out = torch.full((len(rows) + 1, 2), -7, dtype=torch.int32, device=logits.device)
    sample(logits, choices, logits.new_zeros(1, 1, dtype=torch.uint8) if seen is None else seen, out[:-1])
    assert (out[-1] == -7).all()
    return out[:-1].cpu().long()


def drawn(logits, rows, seen=None):
    tokens, failed = outcomes(logits, rows, seen).T
    assert not failed.any()
    return tokens


def bitmaps(masks):
    return torch.from_numpy(np.packbits(masks.numpy(), axis=1, bitorder="little"))


def test_the_generator_is_splitmix64():
    words = splitmix(torch.tensor(0), torch.arange(2)).tolist()
    assert [word % 2**64 for word in words] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_seed", [False, True])
@pytest.mark.parametrize(
    "temperature, top_p, top_k", [(1, 1, 0), (0.6, 1, 5), (1.5, 0.7, 0), (2, 0.8, 9), (1, 1e-9, 0)]
)
def test_draws_follow_the_distribution_that_transformers_defines(device, by_seed, temperature, top_p, top_k):
    logits, draws = torch.randn(1, 24, generator=torch.Generator().manual_seed(1)).half(), 4000
    scores = TemperatureLogitsWarper(float(temperature))(None, logits.float())
    wanted = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 24)(None, scores)).softmax(-1)[0] * draws
    rows = [(temperature, top_p, top_k, *((5, n) if by_seed else (n, 5))) for n in range(draws)]
    counts = drawn(logits.repeat(draws, 1).to(device), rows).bincount(minlength=24)
    assert ((counts - wanted).abs() <= 4.5 * wanted.sqrt()).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ties_and_logits_that_are_not_finite(device, dtype):
    logits = torch.zeros(6, 40008, dtype=dtype)
    logits[0, [39000, 77, 20000]] = 3
    logits[1], logits[2], logits[3, 40007], logits[4, 123] = math.nan, -math.inf, -math.nan, math.inf
    logits[5], logits[5, 9] = -math.inf, -60000
    logits = logits.to(device)
    assert drawn(logits[:1], [(0, 0, 0, 0, 0)]) == 77
    for row in (0, 0, 0), (1, 1, 0), (1, 0.5, 3), (1e-44, 1, 0), (1, 1e-60, 0), (1e30, 0.9, 2):
        (token, failed), *others = outcomes(logits, [(*row, 0, 2**64 - 1)] * 6).tolist()
        assert 0 <= token < 40008 and not failed and others == [[0, 1]] * 4 + [[9, 0]]
    tied = drawn(logits[:1].repeat(60, 1), [(1, 1, 2, 0, seed) for seed in range(60)])
    assert set(tied.tolist()) == {77, 20000, 39000}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype, width", [(torch.bfloat16, 128256), (torch.float16, 50257), (torch.bfloat16, 3)])
def test_a_batch_equals_the_reference_on_each_row_alone(device, dtype, width):
    kinds = [(0, 1, 0), (1, 1, 0), (0.7, 1, 50), (0.8, 0.9, 0), (1.2, 0.6, 1000), (1, 1, width), (5, 1, 2)]
    rows = [(*kinds[n % 7], 100 + n, n * 0x123456789ABCDEF) for n in range(35 if device == "cuda" else 7)]
    logits = (3 * torch.randn(len(rows), width, generator=torch.Generator().manual_seed(2))).to(dtype)
    logits[::2] -= 30  # floors below zero too
    alone = [int(drawn(logits[n : n + 1], [row])) for n, row in enumerate(rows)]
    for _ in range(2):
        assert drawn(logits.to(device), rows).tolist() == alone


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype, width", [(torch.bfloat16, 70000), (torch.float16, 5003), (torch.bfloat16, 3)])
def test_the_penalty_is_that_of_transformers_and_the_token_joins_its_bitmap(device, dtype, width):
    kinds, generator = [(0, 1, 0), (1, 1, 0), (0.7, 1, 5), (0.8, 0.6, 0)] * 3, torch.Generator().manual_seed(3)
    penalties = [2.0] * 4 + [0.5] * 4 + [0.0, 4.0] * 2  # powers of two, whose results need no rounding
    logits = (3 * torch.randn(12, width, generator=generator)).to(dtype)
    logits[::3] -= 30
    masks, scores = torch.rand(12, width, generator=generator) < 0.6, logits.clone()
    for row, penalty in enumerate(penalties):
        if penalty:
            scores[row] = RepetitionPenaltyLogitsProcessor(penalty)(masks[row].nonzero().T, logits[row : row + 1])
    rows = [(*kind, 7, n) for n, kind in enumerate(kinds)]
    wanted, seen, given = drawn(scores, rows), bitmaps(masks).flip(0).to(device), logits.to(device, copy=True)
    assert drawn(given, [(*row, penalties[n], 11 - n) for n, row in enumerate(rows)], seen).equal(wanted)
    assert not wanted.equal(drawn(logits, rows)) and given.cpu().equal(logits)
    masks[range(12), wanted] |= torch.tensor(penalties) > 0
    assert seen.cpu().flip(0).equal(bitmaps(masks))


@pytest.mark.parametrize("device", DEVICES)
def test_a_penalised_logit_is_not_rounded_to_a_tie(device):
    logits, seen = torch.tensor([[19, 20, 3]] * 2, dtype=torch.bfloat16), bitmaps(torch.tensor([[0, 1, 0]] * 2))
    rows = [(0, 1, 0, 0, 0, 1.05, 0), (1e-3, 0.9, 2, 0, 0, 1.05, 1)]
    assert drawn(logits.to(device), rows, seen.to(device)).tolist() == [1, 1]
