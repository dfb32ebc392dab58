"""Calls of wl.gated_delta_net, and the layer token by token, with the roundings of Transformers' own."""

import contextlib
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from traps import assert_accurate, fenced, poisoned, spoil

import warploom as wl


def layer(device, lengths, *, heads=(2, 2), dims=(128, 128), width=4, dtype=torch.bfloat16, grouped=False, ragged=True):
    """heads: key heads, and value heads to each. Every third sequence starts from zeros, and unused slots hold NaN.

    The inputs are views of one projection: in Qwen3.5's order, or if `grouped` in Qwen3-Next's.
    """
    (key_heads, group), (key_dim, value_dim), tokens, count = heads, dims, sum(lengths), len(lengths)
    sizes = torch.tensor([key_dim, key_dim, group * value_dim, group * value_dim, group, group])
    outer, inner = ((key_heads,), 1) if grouped else ((), key_heads)
    columns = int(sizes.sum()) * inner

    def make(*shape, dtype=dtype, **options):
        return fenced(*shape, dtype=dtype, device=device, **options)

    q, k, v, gate, a, b = make(tokens, *outer, columns, pad=-columns % 8).split((sizes * inner).tolist(), -1)
    value_heads = heads if grouped else (key_heads * group,)
    channels = (sizes[:3] * key_heads).tolist()
    slots = torch.randperm(count + 2, device=device)[:count].int()
    sources = slots.clone()
    sources[2::3] = -1
    exact = torch.promote_types(dtype, torch.float32)
    pools = (
        make(count + 2, width - 1, sum(channels)),
        make(count + 2, key_heads * group, *dims[::-1], dtype=exact, scale=0.1),
    )
    for slot in set(range(count + 2)).difference(sources.tolist()):
        spoil(pools[0][slot]), spoil(pools[1][slot])
    return {
        "q": q.view(tokens, key_heads, key_dim),
        "k": k.view(tokens, key_heads, key_dim),
        "v": v.view(tokens, *value_heads, value_dim),
        "gate": gate.view(tokens, *value_heads, value_dim),
        "a": a,
        "b": b,
        "conv_state": pools[0],
        "state": pools[1],
        "slots": slots,
        "conv_weights": make(sum(channels), width, scale=0.5).split(channels),
        "a_log": torch.linspace(-6, 1, key_heads * group, device=device),
        "dt_bias": make(key_heads * group),
        "norm_weight": make(value_dim),
        "eps": 1e-5,
        "sources": sources,
        "query_starts": torch.tensor([0, *accumulate(lengths)], device=device) if ragged else None,
    }


def expected(call, dtype):
    """The result and both pools. What is outside the recurrence is computed in `dtype`."""
    exact, (_, heads, value_dim, key_dim) = torch.promote_types(dtype, torch.float32), call["state"].shape
    q, k, v, gate, a, b = (call[name].flatten(1).to(dtype) for name in ("q", "k", "v", "gate", "a", "b"))
    out, histories, states = (
        torch.zeros_like(v),
        call["conv_state"].to(dtype, copy=True),
        call["state"].to(exact, copy=True),
    )
    weight, widths = torch.cat(call["conv_weights"]).to(dtype)[:, None], [x.shape[1] for x in (q, k, v)]
    decays = (-call["a_log"].to(exact).exp() * F.softplus(a.to(exact) + call["dt_bias"])).exp()
    inputs, betas = torch.cat([q, k, v], 1), b.sigmoid().to(exact)
    starts = range(len(q) + 1) if call["query_starts"] is None else call["query_starts"].tolist()
    for (start, end), source, slot in zip(
        pairwise(starts), call["sources"].tolist(), call["slots"].tolist(), strict=True
    ):
        if slot < 0 or start == end:
            continue
        history, state = (pool[source] if source >= 0 else torch.zeros_like(pool[0]) for pool in (histories, states))
        seen = torch.cat([history, inputs[start:end]])
        mixed = (seen.unfold(0, weight.shape[2], 1).to(exact) * weight[:, 0]).sum(-1).to(dtype)
        q, k, v = F.silu(mixed).to(exact).split(widths, 1)
        q, k = (x.unflatten(1, (-1, key_dim)).repeat_interleave(heads * key_dim // widths[0], 1) for x in (q, k))
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        results = []
        for query, key, value, decay, beta in zip(q, k, v, decays[start:end], betas[start:end], strict=True):
            state = state * decay[:, None, None]
            correction = beta[:, None] * (value.view(heads, -1) - (state * key[:, None]).sum(-1))
            state = state + correction[..., None] * key[:, None]
            results.append((state * query[:, None]).sum(-1))
        h = (torch.stack(results) * key_dim**-0.5).to(dtype).to(exact)
        h = (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + call["eps"])).to(dtype) * call["norm_weight"].to(dtype)
        out[start:end] = h.flatten(1) * F.silu(gate[start:end].to(exact))
        histories[slot], states[slot] = seen[end - start :], state
    return out.view(len(out), heads, value_dim), histories, states


def check(call):
    """Makes the call, and holds its result and its pools to the accuracy rule."""
    dtype, before = call["q"].dtype, wl.stats()
    stock, exact = expected(call, dtype), expected(call, torch.float64)
    with poisoned() if call["q"].is_cuda else contextlib.nullcontext():
        got = wl.gated_delta_net(**call)
    assert wl.stats().fallbacks == before.fallbacks and got.dtype == dtype and got.is_contiguous()
    assert_accurate(got, stock[0], exact[0])
    torch.testing.assert_close(call["conv_state"], stock[1], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(call["state"].isnan(), exact[2].isnan())
    assert_accurate(*(state.nan_to_num() for state in (call["state"], stock[2], exact[2])))
    return got
