"""The engine's sampling operator."""

import math

import torch
from fuzz_bounds import STEP
from fuzz_case import SPECIALS

from warploom.ops.sample import api
from warploom.ops.sample.choice import CHOICE, WORDS, unpack
from warploom.ops.sample.reference import penalised, rounded_down
from warploom.ops.splitmix import splitmix

LARGEST = torch.finfo(torch.float32).max
MASS = 2.0**-14  # what a sum of weights may be off by, as a share of itself: 200 fp32 additions, and their exponentials
# Less than one vector for each thread, a few, and more than one batch of loads.
VOCABULARIES = (1, 300), (300, 20_000), (20_000, 270_000)
MOST_LOGITS = 400_000  # in a call of a few rows


def candidates(logits, choices, dtype):
    """Which tokens of each row a correct kernel may give, and the one that exact arithmetic gives.

    Greedy rows and top-k compare logits alone, and are exact. fp32 may swap two scores that nearly tie, and may move
    top-p's floor where the mass from a logit up is nearly p. So a token passes if it may have been kept, and may have
    beaten all that must have been.
    """
    temperature, top_p, top_k, position, seed, *_ = choices
    values, tokens = logits.double(), logits.shape[1]
    ids, ranked = torch.arange(tokens, device=logits.device), values.sort(descending=True).values
    top, coldness = ranked[:, :1], temperature.double().reciprocal().clamp(max=LARGEST)

    by_count = rounded_down(ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=tokens), tokens) - 1), dtype)
    mass = torch.where(ranked >= by_count, ((ranked - top) * coldness).exp(), 0).cumsum(1)

    def kept(slack):
        short = (mass < top_p.double() * (1 + slack) * mass[:, -1:]).sum(1, keepdim=True)
        by_mass = rounded_down(ranked.gather(1, short.clamp(max=tokens - 1)), dtype).maximum(by_count)
        return values >= torch.where(top_p < 1, by_mass, by_count)

    fraction = (splitmix(splitmix(splitmix(seed, 0), position), ids) >> 41) & (2**23 - 1)
    noise, gaps = -(-((fraction.double() + 0.5) / 2**23).log()).log(), (values - top) * coldness
    scores, radius = gaps + noise, STEP * (1 + gaps.abs() + noise.abs())
    to_beat = torch.where(kept(-MASS), scores - radius, -math.inf).amax(1, keepdim=True)
    sampled, first = temperature > 0, torch.where(values == top, ids, tokens).amin(1, keepdim=True)
    exact = torch.where(sampled, torch.where(kept(0), scores, -math.inf).argmax(1, keepdim=True), first)
    return torch.where(sampled, kept(MASS) & (scores + radius >= to_beat), ids == first), exact[:, 0]


def _logits(case, rows, tokens):
    """Some rows are masked as by a grammar, all alike, any bits at all, at the dtype's limits, or peaked at one end."""
    shape, limit = (case.calls, rows, tokens), torch.finfo(case.dtype).max
    logits = case.values("logits", shape, scale=case.vary("spread", 0.1, 1, 3, 3, 10), specials=SPECIALS)
    logits = logits - case.vary("lowered by", 0, 0, 30)
    if case.vary("odd rows", False, True):
        lots, ids = torch.rand(shape, device=case.device), torch.arange(tokens, device=case.device)
        odd = (
            logits.masked_fill(lots > case.random.choice((0.5, 3 / tokens)), case.random.choice((-math.inf, math.nan))),
            torch.full_like(logits, case.random.choice((0.0, -limit, *SPECIALS))),
            case.values("bits", shape, torch.int16).view(case.dtype),
            logits.masked_fill(lots < 0.3, -limit).masked_fill(lots > 1 - 2 / tokens, limit),
            logits.masked_fill(ids == case.random.choice((0, tokens - 1, tokens - 1)), limit),
        )
        kinds = torch.randint(2 * len(odd), (case.calls, rows, 1), device=case.device)
        for kind, values in enumerate(odd):
            logits = torch.where(kinds == kind, values, logits)
    return case.place("logits", logits)


def _choice(random, tokens, seen_row):
    temperature = random.choice((0, 0, 1, 1, *[random.uniform(0.1, 2)] * 4, random.choice((1e-44, 1e-6, 50, 1e30))))
    top_p = random.choice((1, 1, 1, 0.9, 0.5, random.random(), random.choice((1e-60, 1e-9, 1 - 2**-24))))
    top_k = random.choice((0, 0, 0, 2, 50, random.randint(1, tokens), random.choice((1, tokens - 1, tokens))))
    position = random.choice((0, 2**31 - 1, *[random.randrange(2**17)] * 4))
    seed = random.choice((0, 2**64 - 1, *[random.getrandbits(64)] * 4))
    penalty = random.choice((0, 0, 0, 1.1, random.uniform(0.5, 3)))
    return CHOICE.pack(temperature, top_p, top_k, position, seed, penalty, seen_row)


def sample(case):
    if case.large:
        tokens, rows = case.size("tokens", 8, 6000, 8), case.size("rows", 70, 300)
    else:
        tokens = case.size("tokens", *case.option("vocabulary", *VOCABULARIES), 8)
        rows = case.note("rows", min(case.size("rows", 1, 40), max(2, MOST_LOGITS // tokens)))
    logits, skipped = _logits(case, rows, tokens), case.vary("choices skipped", 0, 1)
    packed = bytearray().join(_choice(case.random, tokens, row) for row in range(case.calls * (skipped + rows)))
    choices = torch.frombuffer(packed, dtype=torch.int32).view(case.calls, -1, WORDS)
    choices = case.place("choices", choices, ("dense",))[:, skipped:]
    before = torch.randint(256, (case.calls * (skipped + rows), -(-tokens // 8)), dtype=torch.uint8, device=case.device)
    seen = case.shared("seen", before, ("dense",), written=True)
    out = torch.full((case.calls, rows, 2), -1, dtype=torch.int32)
    out = case.place("out", out, ("dense", "misaligned"), written=True)
    case.run("sample", lambda i: api.sample(logits[i], choices[i], seen, out[i]))

    chosen = unpack(choices.flatten(0, 1))
    values = penalised(logits.flatten(0, 1), chosen, before)
    (allowed, exact), failed = candidates(values, chosen, case.dtype), ~values.amax(1).isfinite()
    got = out[..., 0].flatten().long().clamp(0, tokens - 1)  # one out of range then differs from what is expected
    expected = torch.where(allowed.gather(1, got[:, None])[:, 0], got, exact)
    case.expect("tokens", out, torch.stack((expected.masked_fill(failed, 0), failed), 1).view_as(out), torch.int32)
