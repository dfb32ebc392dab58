"""The meaning of `wl.route`, `wl.grouped_linear` and `wl.moe`, in plain PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.formats.packed import Weight, multiply
from warploom.ops.moe.routing import LEAST_TOTAL, Routing
from warploom.runtime.checks import check_indices
from warploom.runtime.precision import exact_dtype
from warploom.torch_private.tracing import readable


def _best(values: Tensor, count: int) -> Tensor:
    """Their indices, best first. Ties go to the lowest, and a NaN ranks as minus infinity."""
    ranked = values.masked_fill(values.isnan(), -math.inf) + 0.0  # a GPU's sort may tell the two zeros apart
    return ranked.argsort(dim=-1, descending=True, stable=True)[..., :count]


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = logits.to(exact_dtype(logits.dtype))
    scores = logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
    ranks = logits if routing.ranks_by_logit else scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        groups = ranks.unflatten(-1, (routing.groups, -1))
        kept = _best(groups.gather(-1, _best(groups, routing.group_top)).sum(-1), routing.top_groups).sort().values
        allowed = (kept[..., None] * groups.shape[-1] + torch.arange(groups.shape[-1], device=kept.device)).flatten(-2)
        ids = allowed.gather(-1, _best(ranks.gather(-1, allowed), routing.top_k))
    else:
        ids = _best(ranks, routing.top_k).clone(memory_format=torch.contiguous_format)
    weights = scores.gather(-1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + LEAST_TOTAL)
    return ids, (weights * routing.scale).masked_fill(scores.isnan().any(-1, keepdim=True), math.nan)


def by_expert(x: Tensor, owners: Tensor, experts: int, width: int, apply: Callable[[Tensor, int], Tensor]) -> Tensor:
    """apply(row, owner) for each row of x [tokens, K] and each of its owners [tokens, n], as [tokens, n, width].

    An owner out of range gives zeros.
    """
    out = x.new_zeros(*owners.shape, width)
    if not readable(owners):  # a record must hold for any ids: all experts take all tokens
        for expert in range(experts):
            out = torch.where((owners == expert)[..., None], apply(x, expert).to(x.dtype)[:, None], out)
        return out
    for expert in owners.unique().tolist():
        if 0 <= expert < experts:
            tokens, choices = (owners == expert).nonzero(as_tuple=True)
            out[tokens, choices] = apply(x[tokens], expert).to(x.dtype)
    return out


def unknown_ids(ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    """With a weight of zero any expert adds nothing. Transformers marks another rank's experts so."""
    unknown = (ids >= experts) & (weights != 0)
    if readable(ids):
        check_indices("ids", unknown, f"there are {experts} experts", ids)
    return unknown


def _multiply(x: Tensor, experts: Weight, index: int, bias: Tensor | None = None) -> Tensor:
    sums = multiply(x, experts[index] if isinstance(experts, Tensor) else experts.expert(index))
    return sums if bias is None else sums + bias[index]


def grouped_linear(x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    (experts, width, _), ends = weight.shape, ends.long().contiguous()
    bad = (ends < pad(ends, (1, 0))[:-1]) | (ends > len(x))
    if readable(ends):
        check_indices("ends", bad, f"the ends must lie from 0 to x's {len(x)} rows, and never fall", ends)
    owners = torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True)
    out = by_expert(x, owners[:, None], experts, width, lambda rows, expert: _multiply(rows, weight, expert))
    return out.view(len(x), width).masked_fill(bad.any(), math.nan)


def moe(call: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """call: has the experts, and what else is added."""

    def apply(rows: Tensor, expert: int) -> Tensor:
        sums = _multiply(rows, call.gate_up, expert, call.gate_up_bias)
        middle = call.gate(sums.to(x.dtype).to(sums.dtype) if call.gate.interleaved else sums)
        return _multiply(middle.to(x.dtype), call.down, expert, call.down_bias)

    experts, tokens = call.down.shape[0], math.prod(x.shape[:-1])
    total = x.new_zeros(x.shape, dtype=exact_dtype(x.dtype))
    if call.residual is not None:
        total = total + call.residual
    if call.shared is not None:
        share = 1 if call.shared_logits is None else call.shared_logits.to(total.dtype).sigmoid()
        total = total + share * call.shared
    spoilt = unknown_ids(ids, weights, experts).any(-1, keepdim=True)
    flat, total, ids, weights = (tensor.reshape(tokens, tensor.shape[-1]) for tensor in (x, total, ids, weights))
    rows = by_expert(flat, ids, experts, x.shape[-1], apply)
    for row, weight in zip(rows.unbind(1), weights.masked_fill((ids < 0) | (ids >= experts), 0).unbind(1), strict=True):
        total = total + weight[:, None].to(total.dtype) * row
    result = total.to(x.dtype).reshape(x.shape).masked_fill(spoilt, math.nan).contiguous()
    return result if call.out is None else call.out.copy_(result)
