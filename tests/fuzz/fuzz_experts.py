"""wl.route, wl.grouped_linear and wl.moe."""

import math

import torch
from four_bit_oracle import KINDS
from fuzz_bounds import STEP, UNDERFLOW, Ball, product, summing
from fuzz_case import ACTIVATIONS, FLOAT, HALF, SPECIALS
from fuzz_linear import keep_stored
from moe_oracle import SCHEMES, experts

import warploom as wl


def route(case):
    tokens, count = case.size("tokens", *(3000, 9000) if case.large else (1, 70)), case.size("experts", 1, 1024)
    top_k = case.note("top_k", min(count, case.size("top_k", 1, 12)))
    dtype, renormalize = case.option("logits dtype", case.dtype, FLOAT), case.chance("renormalize")
    logits = case.fresh("logits", tokens, count, dtype=dtype, specials=(math.nan, -math.inf))
    ids, weights = zip(*case.run("route", lambda i: wl.route(logits[i], top_k, renormalize=renormalize)), strict=True)

    scores = logits.double()
    ranked = scores.nan_to_num(-math.inf, neginf=-math.inf) + 0.0  # one zero
    best = ranked.sort(dim=-1, descending=True, stable=True).indices[..., :top_k]
    exact = scores.softmax(-1).gather(-1, best)
    exact = exact / exact.sum(-1, keepdim=True) if renormalize else exact
    exponents = exact.log().abs().nan_to_num(posinf=0)
    ball = Ball.of(exact, exact * (summing(count) + STEP * exponents) + UNDERFLOW)
    case.expect("ids", ids, best, torch.int64)
    case.expect("weights", weights, ball.unless(scores.isneginf().all(-1, keepdim=True)), FLOAT)


class Experts:
    def __init__(self, case, name, scheme, count, n, k):
        self.dtype, self.scheme = case.dtype, scheme.split()[0]
        if scheme == "dense":
            self.dense = self.weight = case.weight(name, count, n, k, depth=k)
        else:
            self.weight = keep_stored(case, name, experts(case.device, count, n, k, scheme, case.dtype))
            self.dense = self.weight.dequantize(torch.float64)

    def multiply(self, rows, owners):
        """Each row by its owner's matrix, or by any if it has none."""
        count, n, k = self.dense.shape
        index = owners.long().clamp(0, count - 1)[..., None, None].expand(*owners.shape, 1, n)

        def by_owner(x, weight):
            every = (x @ weight.flatten(0, 1).T).unflatten(-1, (count, n))
            return every.expand(*owners.shape, count, n).gather(-2, index)[..., 0, :]

        return product(rows, self.dense, self.dtype, k, by_owner, scheme=self.scheme)


def _counts(case, most_rows):
    """Of the experts and the rows. The oracle multiplies every row by every expert."""
    count = case.size("experts", 1, 8 if case.large else 70)
    crowd = 4 if case.option("crowd", "few", "many") == "few" else most_rows
    rows = case.size("rows", 1500, 2500) if case.large else case.size("rows", 1, crowd)
    return count, case.note("rows", rows if case.large else min(rows, 1200 // count))


def _scheme(case):
    scheme = case.option("scheme", "dense", *SCHEMES, "four bits", "four bits")
    return case.option("kind", *KINDS) if scheme == "four bits" else scheme


def grouped_linear(case):
    (count, rows), scheme = _counts(case, 400), _scheme(case)
    n, k = case.size("n", *(1000, 1500) if case.large else (8, 300), 8), case.size("k", 8, 600, 8)
    x, bank = case.fresh("x", rows, k, specials=SPECIALS), Experts(case, "weight", scheme, count, n, k)
    ends = torch.randint(-1 - rows // 8, rows + 2 + rows // 4, (case.calls, count), device=case.device)
    ends = ends.clamp(0, rows).sort().values
    ends = case.place("ends", ends.to(case.index_dtype("ends")))
    owners = (ends[:, None] <= torch.arange(rows, device=case.device)[:, None]).sum(-1)
    results = case.run("grouped_linear", lambda i: wl.grouped_linear(x[i], bank.weight, ends[i]))
    case.expect("result", results, bank.multiply(x, owners).zero_unless((owners < count)[..., None]))


def moe(case):
    (count, tokens), scheme = _counts(case, 100), _scheme(case)
    top_k, activation = case.size("top_k", 1, 2 if case.large else 6), case.option("activation", *ACTIVATIONS)
    hidden, inner = case.size("hidden", *(600, 900) if case.large else (16, 300), 8), case.size("inner", 8, 200, 8)
    multiple = 128 if scheme == "fp8 blocks" else 16 if scheme in KINDS else 1  # any other falls back
    inner = case.note("inner", inner + -inner % multiple)
    x = case.fresh("x", tokens, hidden, huge=16 if case.dtype is HALF else None, specials=SPECIALS)
    gate_up, down = (
        Experts(case, "gate_up", scheme, count, 2 * inner, hidden),
        Experts(case, "down", scheme, count, hidden, inner),
    )
    ids = torch.rand(case.calls, tokens, top_k, device=case.device) ** case.vary("skew", 1, 1, 4)
    ids = (ids * (count + 0.4)).long().masked_fill(torch.rand_like(ids) < 0.05, -1)
    valid, ids = (ids >= 0) & (ids < count), case.place("ids", ids.to(case.index_dtype("ids")))
    weights = case.normal(*ids.shape).masked_fill(ids < 0, math.nan).masked_fill(ids >= count, 0)
    weights = case.place("weights", weights.to(case.option("weights dtype", case.dtype, FLOAT)))
    sizes = {"gate_up_bias": 2 * inner, "down_bias": hidden}
    options = {name: case.parameter(name, case.normal(count, size), 0.3) for name, size in sizes.items()}
    options |= {"activation": activation, "interleaved": case.chance("interleaved", 0.3)}
    residual = case.fresh("residual", tokens, hidden) if case.chance("residual", 0.3) else [None] * case.calls
    banks = gate_up.weight, down.weight
    results = case.run("moe", lambda i: wl.moe(x[i], *banks, ids[i], weights[i], residual=residual[i], **options))

    def biased(sums, name):
        return sums if options[name] is None else sums + options[name][ids.long().clamp(0, count - 1)]

    h = biased(gate_up.multiply(x[:, :, None], ids), "gate_up_bias")
    gate, up = h[..., :inner], h[..., inner:]
    if options["interleaved"]:
        gate, up = h[..., ::2].rounded(case.dtype), h[..., 1::2].rounded(case.dtype)
    h = biased(down.multiply((gate.activated(activation) * up).rounded(case.dtype), ids), "down_bias")
    terms = (h.rounded(case.dtype) * weights[..., None]).zero_unless(valid[..., None])
    total = sum((terms[:, :, j] for j in range(1, top_k)), terms[:, :, 0])
    case.expect("result", results, total if residual[0] is None else total + residual)
