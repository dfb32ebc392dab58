"""The meaning of sampling, in plain PyTorch.

The token with the largest logit / temperature + Gumbel noise is a draw from the softmax. The noise is a function of
seed, position and token alone, so nothing else in the batch can change it.
"""

import math

import torch
from torch import Tensor

from warploom.ops.sample.choice import unpack

_LARGEST = torch.finfo(torch.float32).max
_GOLDEN, _FIRST, _SECOND = (word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_NOISE_BITS = 23


def _shifted(words: Tensor, bits: int) -> Tensor:
    """As unsigned words shift right."""
    return (words >> bits) & (2 ** (64 - bits) - 1)


def _draw(stream: Tensor, counter: Tensor | int) -> Tensor:
    """That output of the SplitMix64 generator."""
    words = stream + (counter + 1) * _GOLDEN
    words = (words ^ _shifted(words, 30)) * _FIRST
    words = (words ^ _shifted(words, 27)) * _SECOND
    return words ^ _shifted(words, 31)


def _floor(values: Tensor, coldness: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """The lowest logit that top-k and then top-p keep. Equal logits stay or go together."""
    ranked, tokens = values.sort(descending=True).values, values.shape[1]
    by_count = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=tokens), tokens) - 1)
    mass = ((ranked - ranked[:, :1]) * coldness).exp().masked_fill(ranked < by_count, 0).double().cumsum(1)
    by_mass = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=tokens - 1))
    return torch.where(top_p < 1, by_mass, by_count)


def choose(logits: Tensor, choices: Tensor) -> Tensor:
    temperature, top_p, top_k, position, seed = unpack(choices)
    values = logits.float().nan_to_num(-_LARGEST)
    if not (temperature > 0).any():
        return values.argmax(1)
    coldness = temperature.reciprocal().clamp(max=_LARGEST)
    words = _draw(_draw(_draw(seed, 0), position), torch.arange(values.shape[1], device=values.device))
    uniform = (_shifted(words, 64 - _NOISE_BITS).float() + 0.5) / 2**_NOISE_BITS
    scores = (values - values.amax(1, keepdim=True)) * coldness - (-uniform.log()).log()
    scores = scores.masked_fill(values < _floor(values, coldness, top_p, top_k), -math.inf)
    return torch.where(temperature > 0, scores, values).argmax(1)
