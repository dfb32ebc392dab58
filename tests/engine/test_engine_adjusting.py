"""The adjusted sampler and the scorer: their references against the definitions, and their kernels against those."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_helpers import DEVICES
from torch.nn.functional import pad
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from warploom.ops.sample.api import sample, sample_adjusted, score
from warploom.ops.sample.choice import ADJUSTED_WORDS, ADJUSTMENT, CHOICE, MOST_TOP, NONE, SCORE_WORDS, WORDS

POISON = -7
SHAPES = [(torch.bfloat16, 70000), (torch.float16, 5003), (torch.bfloat16, 3)]


def row(heat=0, top_p=1, top_k=0, seed=0, penalty=0, seen=0, min_p=0, offsets=(NONE, 0, 0), mask=NONE, active=True):
    margin = -heat * math.log(min_p) if min_p else math.inf
    return CHOICE.pack(heat, top_p, top_k, 9, seed, penalty, seen) + ADJUSTMENT.pack(active, margin, *offsets, mask)


def words(rows):
    return torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.int32).view(-1, ADJUSTED_WORDS)


def packed(flags, dtype):
    bits = pad(flags, (0, -flags.shape[1] % (8 * dtype.itemsize))).unflatten(1, (-1, 8))
    return (bits << torch.arange(8)).sum(-1).byte().view(dtype)


def adjusted(device, logits, rows, offsets=None, allowed=None, seen=None):
    """The outcomes, and the offsets and bitmaps as they are afterwards."""
    nothing = torch.zeros(1, logits.shape[1])
    offsets, allowed, seen = (nothing if each is None else each for each in (offsets, allowed, seen))
    out = torch.full((len(rows) + 1, 2), POISON, dtype=torch.int32, device=device)
    offsets = pad(offsets, (0, -logits.shape[1] % 8), value=math.nan).to(device, copy=True)
    seen, masks = packed(seen.long(), torch.uint8).to(device), packed(allowed.long(), torch.int32).to(device)
    sample_adjusted(logits.to(device), words(rows).to(device), seen, out[:-1], offsets, masks)
    assert (out[-1] == POISON).all()
    return out[:-1].cpu(), offsets[:, : logits.shape[1]].cpu(), seen.cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("heat, top_p, top_k, min_p", [(1, 1, 0, 0.2), (0.6, 1, 5, 0), (2, 0.8, 9, 0.6), (1, 1, 0, 1)])
def test_draws_follow_the_distribution_that_transformers_defines(device, heat, top_p, top_k, min_p):
    """The offsets take every logit to where 16 bits could not tell them apart."""
    generator, draws = torch.Generator().manual_seed(1), 3000
    logits, offsets = torch.randn(1, 37, generator=generator).bfloat16(), 1000 + torch.randn(1, 37, generator=generator)
    allowed = torch.rand(1, 37, generator=generator) < 0.7
    scores = TemperatureLogitsWarper(float(heat))(None, (logits + offsets).masked_fill(~allowed, -math.inf))
    for warper in TopKLogitsWarper(top_k or 37), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        scores = warper(None, scores)
    first = float(offsets[0, 0])
    rows = [row(heat, top_p, top_k, n, min_p=min_p, offsets=(n, 0, first), mask=0) for n in range(draws)]
    out, _, _ = adjusted(device, logits.repeat(draws, 1), rows, offsets.repeat(draws, 1), allowed)
    wanted = scores.softmax(-1)[0] * draws
    assert ((out[:, 0].bincount(minlength=37) - wanted).abs() <= 4.5 * wanted.sqrt()).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype, width", SHAPES)
def test_a_batch_equals_plain_sampling_of_the_adjusted_logits(device, dtype, width):
    count, generator = 40 if device == "cuda" else 8, torch.Generator().manual_seed(2)
    logits = (3 * torch.randn(count, width, generator=generator) - 30 * (torch.arange(count) % 2)[:, None]).to(dtype)
    offsets = torch.randn(count, width, generator=generator)
    allowed, seen = torch.rand(2, count, width, generator=generator) < 0.6
    allowed[:, 1], kinds, rows, values = True, [(0, 1, 0), (1, 1, 0), (0.7, 1, 50), (0.8, 0.6, 0)], [], logits.float()
    changed, marked = offsets.clone(), seen.clone()
    for n in range(count):
        other, options = count - 1 - n, {"active": n != 6}
        if n % 2:
            values[n] *= torch.where(seen[other], torch.where(values[n] < 0, 2, 0.5), 1)
            options |= {"penalty": 2, "seen": other}
        if n % 3:
            changed[other, 1] = 1.5
            values[n] += changed[other]
            options["offsets"] = other, 1, 1.5
        if n % 5 < 3:
            values[n, ~allowed[other]], options["mask"] = -math.inf, other
        rows.append(row(*kinds[n // 2 % 4], n, **options))
    wanted = torch.empty(count, 2, dtype=torch.int32)
    plain = words([row(*kinds[n // 2 % 4], n) for n in range(count)])[:, :WORDS].contiguous()
    sample(values, plain, torch.zeros(1, 1, dtype=torch.uint8), wanted)
    wanted[6] = POISON
    marked[range(count - 2, -1, -2), wanted[1::2, 0]] = True
    found = adjusted(device, logits, rows, offsets, allowed, seen)
    assert all(map(torch.equal, found, (wanted, changed, packed(marked.long(), torch.uint8))))


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_fails_with_no_token_allowed_or_a_forbidden_one_not_finite(device):
    logits = torch.tensor([[1, 2, 3], [1, math.nan, 3], [1, math.inf, 3], [1, 2, -6e4]], dtype=torch.bfloat16)
    allowed = torch.tensor([[0, 0, 0], [0, 0, 1]])
    for heat in 0, 1:
        rows = [row(heat, 0.5, 2, min_p=0.5, mask=int(n > 0)) for n in range(4)]
        assert adjusted(device, logits, rows, allowed=allowed)[0].tolist() == [[0, 1]] * 3 + [[2, 0]]


def scored(logits, tokens, counts):
    """Each row's logprob, likeliest tokens and their logprobs. Nothing beyond a row's count may be written."""
    out = torch.full((len(logits) + 1, SCORE_WORDS), POISON, dtype=torch.int32, device=logits.device)
    score(logits, *torch.tensor([tokens, counts], dtype=torch.int32, device=logits.device).T.contiguous().T, out[:-1])
    out = out.cpu()
    assert all((each[max(0, 2 * count - 1) :] == POISON).all() for each, count in zip(out, [*counts, 0], strict=True))
    return out[:-1, 0].view(torch.float32), out[:-1, 1::2].long(), out[:-1, 2::2].view(torch.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype, width", SHAPES)
def test_scores_are_the_log_softmax_and_a_greedy_token_has_the_bits_of_the_best(device, dtype, width):
    count = 44 if device == "cuda" else 6
    room = (3 * torch.randn(count, width + 8, generator=torch.Generator().manual_seed(3))).to(dtype)
    logits, counts = room[:, :width], [(MOST_TOP + 1 + 5 * n) % (MOST_TOP + 2) for n in range(count - 2)] + [0, 1]
    logits[0, [-1, 0, width // 2]] = 20
    tokens = [int(logits[n].argmax()) if n % 2 else width - 1 for n in range(count)]
    own, ranked, theirs = scored(room.to(device)[:, :width], tokens, counts)
    exact, order = logits.double().log_softmax(1), logits.sort(descending=True, stable=True).indices
    allowed = 2 * (logits.to(device).log_softmax(1, torch.float32).cpu() - exact).abs().max() + 2**-24 * -exact.min()
    for n, top in ((n, min(each - 1, width)) for n, each in enumerate(counts) if each):
        assert ranked[n, :top].equal(order[n, :top]) and (theirs[n, top : counts[n] - 1] == -math.inf).all()
        found = torch.cat([own[n, None], theirs[n, :top]])
        assert (found - exact[n, [tokens[n], *order[n, :top]]]).abs().max() <= allowed
        assert not (top and n % 2) or own[n] == theirs[n, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_with_no_softmax_scores_nan(device):
    logits = torch.tensor([[1, math.nan, 3], [1, math.inf, 3], [-math.inf] * 3, [-math.inf, 0, 0]])
    own, ranked, theirs = scored(logits.to(device, torch.bfloat16), [0] * 4, [4] * 4)
    assert own[:3].isnan().all() and own[3] == theirs[3, 2] == -math.inf and ranked[3, :2].tolist() == [1, 2]


@pytest.mark.gpu
def test_both_replay_in_a_graph_from_a_side_stream_on_a_new_thread():
    def replayed():
        logits, allowed = torch.zeros(2, 64, dtype=torch.bfloat16).cuda(), torch.arange(64)[None] < 40
        choices, masks = words([row(mask=0)] * 2).cuda(), packed(allowed.long(), torch.int32).cuda()
        out, scores = choices.new_zeros(2, 2), choices.new_zeros(2, SCORE_WORDS)
        seen, offsets, counts = masks.new_zeros(1, 8).byte(), logits.float(), choices.new_full((2,), 2)

        def both():
            sample_adjusted(logits, choices, seen, out, offsets, masks)
            score(logits, out[:, 0], counts, scores)

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            both()
        with torch.cuda.graph(graph, stream=stream):
            both()
        logits += torch.arange(64, device="cuda")
        graph.replay()
        return out.tolist(), scores[:, 1].tolist(), scores.view(torch.float32)[:, [0, 2]].cpu()

    with ThreadPoolExecutor(1) as pool:
        outcomes, best, logprobs = pool.submit(replayed).result()
    assert outcomes == [[39, 0]] * 2 and best == [63] * 2
    torch.testing.assert_close(logprobs, torch.arange(64.0).log_softmax(0)[[39, 63]].expand(2, 2))
