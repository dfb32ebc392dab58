"""The meaning of sampling, in plain PyTorch.

The token with the largest logit / temperature + Gumbel noise is a draw from the softmax. The noise is a function of
seed, position and token alone, so nothing else in the batch can change it.
"""

import math

import torch
from torch import Tensor

from warploom.ops.sample.choice import BYTE_BITS, MASK_BITS, NONE, WORDS, Choices, unpack, unpack_adjustments
from warploom.ops.splitmix import shifted, splitmix

_LARGEST = torch.finfo(torch.float32).max
_NOISE_BITS = 23


def penalised(logits: Tensor, choices: Choices, seen: Tensor) -> Tensor:
    """In fp32."""
    logits = logits.float()
    if not choices.penalty.any():
        return logits
    tokens = torch.arange(logits.shape[1], device=logits.device)
    repeats = (seen[choices.seen_row, tokens // BYTE_BITS] >> tokens % BYTE_BITS & 1).bool() & (choices.penalty != 0)
    factors = torch.where(logits < 0, choices.penalty, choices.penalty.reciprocal())
    return torch.where(repeats, logits * factors, logits)


def rounded_down(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A floor is a value of the logits' own dtype, which a penalised logit may not be."""
    nearest = values.to(dtype)
    return torch.where(nearest > values, nearest.nextafter(nearest.new_full((), -math.inf)), nearest).to(values.dtype)


def _floor(values: Tensor, coldness: Tensor, top_p: Tensor, top_k: Tensor, dtype: torch.dtype) -> Tensor:
    """The lowest logit that top-k and then top-p keep. Equal logits stay or go together."""
    ranked, tokens = values.sort(descending=True).values, values.shape[1]
    by_count = rounded_down(ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=tokens), tokens) - 1), dtype)
    mass = ((ranked - ranked[:, :1]) * coldness).exp().masked_fill(ranked < by_count, 0).double().cumsum(1)
    by_mass = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=tokens - 1))
    return torch.where(top_p < 1, rounded_down(by_mass, dtype), by_count)


def _drawn(values: Tensor, choices: Choices, dtype: torch.dtype, margin: Tensor | float) -> Tensor:
    if not (choices.temperature > 0).any():
        return values.argmax(1)
    coldness = choices.temperature.reciprocal().clamp(max=_LARGEST)
    stream = splitmix(splitmix(choices.seed, 0), choices.position)
    words = splitmix(stream, torch.arange(values.shape[1], device=values.device))
    uniform = (shifted(words, 64 - _NOISE_BITS).float() + 0.5) / 2**_NOISE_BITS
    top = values.amax(1, keepdim=True)
    floor = _floor(values, coldness, choices.top_p, choices.top_k, dtype).maximum(top - margin)
    scores = ((values - top) * coldness - (-uniform.log()).log()).masked_fill(values < floor, -math.inf)
    return torch.where(choices.temperature > 0, scores, values).argmax(1)


def _outcomes(values: Tensor, choices: Choices, seen: Tensor, dtype: torch.dtype, margin: Tensor | float) -> Tensor:
    failed = ~values.amax(1).isfinite()
    tokens = _drawn(values, choices, dtype, margin).masked_fill(failed, 0)
    marking = choices.penalty[:, 0] != 0
    rows, marked = choices.seen_row[marking, 0], tokens[marking]
    seen[rows, marked // BYTE_BITS] |= (1 << marked % BYTE_BITS).to(seen.dtype)
    return torch.stack((tokens, failed), 1)


def choose(logits: Tensor, packed: Tensor, seen: Tensor) -> Tensor:
    choices = unpack(packed)
    return _outcomes(penalised(logits, choices, seen), choices, seen, logits.dtype, math.inf)


def choose_adjusted(logits: Tensor, packed: Tensor, seen: Tensor, out: Tensor, offsets: Tensor, masks: Tensor) -> None:
    """The penalty comes first, and the floors are in fp32. Forbidding adds -inf, so that it hides no NaN."""
    if not (active := unpack_adjustments(packed[:, WORDS:]).active != 0).any():
        return
    choices, asked = unpack(packed[active, :WORDS]), unpack_adjustments(packed[active, WORDS:])
    values, tokens = penalised(logits[active], choices, seen), torch.arange(logits.shape[1], device=logits.device)
    offset, masked = asked.offsets_row != NONE, asked.mask_row != NONE
    offsets[asked.offsets_row[offset], asked.changed_token[offset]] = asked.changed_offset[offset]
    values[offset] += offsets[asked.offsets_row[offset], : len(tokens)]
    allowed = masks[asked.mask_row[masked, None], tokens // MASK_BITS] >> tokens % MASK_BITS & 1
    values[masked] += torch.where(allowed.bool(), 0, -math.inf)
    out[active] = _outcomes(values, choices, seen, torch.float32, asked.margin[:, None]).int()


def write_scores(logits: Tensor, tokens: Tensor, counts: Tensor, out: Tensor) -> None:
    (rows,) = counts.nonzero(as_tuple=True)
    values, floats = logits[rows].float(), out.view(torch.float32)
    logprobs = values.log_softmax(1)
    floats[rows, 0] = logprobs.gather(1, tokens[rows, None].long())[:, 0]
    for place in range(1, int(counts.max())):
        wanted, (largest, best) = counts[rows] > place, values.max(1, keepdim=True)
        found = logprobs.gather(1, best).masked_fill(largest == -math.inf, -math.inf)
        out[rows[wanted], 2 * place - 1], floats[rows[wanted], 2 * place] = best[wanted, 0].int(), found[wanted, 0]
        values.scatter_(1, best, -math.inf)
