"""The sampling operator: its reference against Transformers' rules, and its kernel against the reference."""

import math

import pytest
import torch
from engine_helpers import DEVICES
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from warploom.ops.sample.choice import CHOICE, WORDS
from warploom.ops.sample.dispatch import sample
from warploom.ops.sample.reference import _draw


def drawn(logits, rows):
    """rows: temperature, top-p, top-k, position and seed."""
    choices = torch.frombuffer(bytearray(b"".join(CHOICE.pack(*row) for row in rows)), dtype=torch.int32)
    out = torch.full((len(rows) + 1,), -7, dtype=torch.int32, device=logits.device)
    sample(logits, choices.view(-1, WORDS).to(logits.device), out[:-1])
    assert out[-1] == -7
    return out[:-1].cpu().long()


def test_the_generator_is_splitmix64():
    words = _draw(torch.tensor(0), torch.arange(2)).tolist()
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
    logits[1], logits[2], logits[3] = math.nan, -math.inf, math.nan
    logits[3, 40007], logits[4, 123], logits[4, 5] = -9, math.inf, math.nan
    logits[5], logits[5, 9] = -math.inf, -60000
    logits = logits.to(device)
    assert drawn(logits, [(0, 0, 0, 0, 0)] * 6).tolist() == [77, 0, 0, 40007, 123, 9]
    for row in (1, 1, 0), (1, 0.5, 3), (1e-44, 1, 0), (1, 1e-60, 0), (1e30, 0.9, 2):
        tokens = drawn(logits, [(*row, 0, 2**64 - 1)] * 6)
        assert ((tokens >= 0) & (tokens < 40008)).all() and tokens[3:].tolist() == [40007, 123, 9]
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
