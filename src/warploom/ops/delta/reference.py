"""The meaning of `wl.gated_delta_net`, in plain PyTorch. A `call` is a DeltaCall. Its indices are read on the host."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from warploom.runtime.checks import check_indices
from warploom.runtime.precision import exact_dtype

_CHUNK, _L2_EPS = 64, 1e-6


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The results and the last state, for tensors [heads, tokens, size]. The corrections solve a triangular system."""
    between = log_decay.expand(-1, -1, q.shape[1]).tril(-1).cumsum(1).exp().tril()  # the decay from column to row
    so_far = log_decay.cumsum(1).exp()
    system, wanted = beta * between * (k @ k.mT), beta * (v - so_far * (k @ state.mT))
    corrections = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    results = so_far * (q @ state.mT) + (between * (q @ k.mT)) @ corrections
    return results, so_far[:, -1:] * state + corrections.mT @ (between[:, -1, :, None] * k)


def _sequence(call: Any, rows: slice, source: int, slot: int) -> Tensor:
    exact, (_, heads, value_dim, key_dim) = exact_dtype(call.q.dtype), call.state.shape
    history, state = (
        pool[source].to(exact) if source >= 0 else pool.new_zeros(pool.shape[1:], dtype=exact)
        for pool in (call.conv_state, call.state)
    )
    q, k, v, gate, a, b = (x[rows].flatten(1).to(exact) for x in (call.q, call.k, call.v, call.gate, call.a, call.b))
    inputs, weight, tokens = torch.cat([history, torch.cat([q, k, v], 1)]), torch.cat(call.conv_weights), len(q)
    mixed = silu(sum(inputs[tap : tap + tokens] * column for tap, column in enumerate(weight.T)))  # type: ignore[arg-type]
    q, k, v = mixed.split([q.shape[1], k.shape[1], v.shape[1]], 1)
    q, k = (x.view(tokens, -1, key_dim).repeat_interleave(heads // call.q.shape[1], 1) for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _L2_EPS) for x in (q, k))
    log_decay = -call.a_log.to(exact).exp() * softplus(a + call.dt_bias)
    by_head = (x.reshape(tokens, heads, -1).transpose(0, 1) for x in (q * key_dim**-0.5, k, v, log_decay, b.sigmoid()))
    results = []
    for q, k, v, log_decay, beta in zip(*(x.split(_CHUNK, 1) for x in by_head), strict=True):
        result, state = _delta_rule(q, k, v, log_decay, beta, state)
        results.append(result)
    call.conv_state[slot], call.state[slot] = inputs[tokens:], state
    normed = torch.rms_norm(torch.cat(results, 1).transpose(0, 1), [value_dim], call.norm_weight.to(exact), call.eps)
    return normed * silu(gate).view_as(normed)


def gated_delta_net(call: Any, out: Tensor) -> Tensor:
    slots, sources, capacity = call.slots, call.sources, len(call.state)
    starts = torch.arange(len(slots) + 1) if call.query_starts is None else call.query_starts
    misplaced = (starts.diff(prepend=starts.new_zeros(1)) < 0) | (starts > len(out))
    check_indices("query_starts", misplaced, f"must not decrease, and must lie from 0 to q's {len(out)} tokens", starts)
    if misplaced.any():
        return out.fill_(math.nan)
    live = (slots >= 0) & (starts.diff().to(slots.device) > 0)
    for name, indices in (("slots", slots), ("sources", sources)):
        check_indices(name, live & (indices >= capacity), f"state has {capacity} slots", indices)
    if slots.is_cpu:
        shared = ((slots[:, None] == slots) | (slots[:, None] == sources)) & live & live[:, None]
        check_indices("slots", shared.sum(1) > 1, "another sequence reads or writes it", slots)
    out.zero_()
    bounds, *places = (map(int, each.cpu()) for each in (starts, sources, slots))  # not `tolist`, under torch.func
    for (start, end), source, slot in zip(pairwise(bounds), *places, strict=True):
        if start < end and slot >= 0:
            out[start:end] = (
                _sequence(call, slice(start, end), source, slot) if max(source, slot) < capacity else math.nan
            )
    return out
