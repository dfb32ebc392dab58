"""From a dense attention mask to each query's range of keys, and exact attention where a mask is no such thing.

A mask stays what Transformers made it, so any code may read or change it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from warploom.ops import fallback, library
from warploom.ops.attention.dense import AttentionCall, attention
from warploom.runtime.precision import exact_dtype
from warploom.torch_private import dynamo_records
from warploom.torch_private.cuda import capturing

_STEP_ELEMENTS = 2**24  # of a mask at a time
_HOLES = "the mask has holes or biases, and so is not one range of keys for each query"
_UNREAD = "the mask may have holes, which cannot be checked while a CUDA graph is being captured"


def spans(mask: Tensor) -> Tensor:
    """The first and one-past-last key that the first head sees: [batch, queries, 2]."""
    seen, keys = mask[:, 0] if mask.dtype is torch.bool else mask[:, 0] == 0, mask.shape[-1]
    key = torch.arange(keys, device=mask.device)  # Inductor cannot reduce int32 values against a dynamic size
    return torch.stack((torch.where(seen, key, keys).amin(-1), torch.where(seen, key + 1, 0).amax(-1)), -1).int()


def _agrees(mask: Tensor, ranges: Tensor) -> Tensor:
    key = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    inside = ((key >= ranges[..., :1]) & (key < ranges[..., 1:]))[:, None]
    if mask.dtype is torch.bool:
        return (inside == mask).all()
    return torch.where(inside, mask == 0, mask <= torch.finfo(mask.dtype).min).all()


def _key_ranges(mask: Tensor, whole: bool = False) -> Tensor:
    """`spans`, which carry the verdict on them. Unless the mask is known to be whole, that takes a synchronisation."""
    parts = mask.split(max(1, _STEP_ELEMENTS * mask.shape[2] // mask.numel()), 2)
    found = [spans(part) for part in parts]
    ranges = found[0].contiguous() if len(found) == 1 else torch.cat(found, 1)
    if whole or not capturing(mask):
        vars(ranges)["fallback_reason"] = None if whole or all(map(_agrees, parts, found)) else _HOLES
    return ranges


def annotate(mask: Tensor, whole: bool) -> None:
    """Let all layers share the ranges of a new mask. whole: it is known to have no holes.

    Outside a compiled region the host looks now, so that a compiled step which is given the mask need not.
    """
    if is_dynamo_compiling():
        if whole:
            dynamo_records.remember(mask, (spans(mask), True))
    elif mask.numel() and dynamo_records.is_real(mask):
        ranges = _key_ranges(mask, whole)
        dynamo_records.remember(mask, (ranges, getattr(ranges, "fallback_reason", _UNREAD) is None))


def attend_masked(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, softcap: Any, sinks: Tensor | None, counted: bool
) -> Tensor:
    """`mask` is [batch or 1, heads or 1, queries, keys]: boolean, or added to the scores.

    counted: whether a mask that the kernel cannot take is a fallback.
    """
    ranges, whole = dynamo_records.recall(mask) or (torch.ops.warploom.key_ranges(mask.detach()), False)
    if whole:
        return attention(q, k, v, scale=scale, softcap=softcap, sinks=sinks, key_range=ranges)
    operator = torch.ops.warploom.masked_attention
    out = library.in_graph(operator, (q, k, v, sinks, mask), q, k, v, scale, softcap, sinks, mask, ranges, counted)
    if is_dynamo_compiling():  # for the next layer, since these uses of the mask only read it
        dynamo_records.remember(mask, (ranges, False))
    return out


def attend_exactly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    *,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    weigh: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Any attention in plain PyTorch, with true gradients. weigh: also return the weights."""
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    exact, blind = exact_dtype(q.dtype), None
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
        blind = (mask == -torch.inf).all(-1, keepdim=True)  # softmax would make NaN of these rows
        mask = mask.masked_fill(blind, 0)
        bias = mask if bias is None else bias + mask
    if softcap is None and sinks is None and not weigh:
        bias = None if bias is None else bias.to(q.dtype).contiguous()
        out = functional.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale)
        return out if blind is None else out.masked_fill(blind, 0), None
    scores = q.to(exact) @ k.to(exact).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(exact)[:, None, None].expand(*q.shape[:3], 1)), -1)
    weights = functional.dropout(scores.softmax(-1)[..., : k.shape[2]], dropout)
    if blind is not None:
        weights = weights.masked_fill(blind, 0)
    return (weights @ v.to(exact)).to(q.dtype), weights.to(q.dtype) if weigh else None


def count_fallback(q: Tensor, reason: str, operator: str = "attention") -> Tensor:
    """Returns q. In a graph it then depends on the count, which is thus made on every call."""
    if is_dynamo_compiling():
        return q + torch.ops.warploom.count_fallback(q.detach(), reason, operator)
    fallback.has_kernel(operator, q, True, name="q", fallback_reason=reason)
    return q


def _masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: Any,
    softcap: Any,
    sinks: Tensor | None,
    mask: Tensor,
    ranges: Tensor,
    counted: bool,
) -> Tensor:
    """An operator, so that a compiled graph makes this choice each time it runs."""
    if reason := getattr(ranges, "fallback_reason", _UNREAD):
        out, _ = attend_exactly(count_fallback(q, reason) if counted else q, k, v, mask, scale, softcap, sinks)
        return AttentionCall(q, k, v).empty().copy_(out)
    return attention(q, k, v, scale=scale, softcap=softcap, sinks=sinks, key_range=ranges)


def _fake_attention(
    q: Any, k: Any, v: Any, scale: Any, softcap: Any, sinks: Any, mask: Any, ranges: Any, _: bool
) -> Tensor:
    return AttentionCall.overload(*AttentionCall(q, k, v, scale, softcap, sinks=sinks, key_range=ranges).flatten())


library.define(
    "key_ranges(Tensor mask) -> Tensor",
    _key_ranges,
    lambda mask: mask.new_empty((mask.shape[0], mask.shape[2], 2), dtype=torch.int32),
)
library.define(
    """masked_attention(Tensor q, Tensor k, Tensor v, float? scale, float? softcap, Tensor? sinks, Tensor mask,
    Tensor ranges, bool counted) -> Tensor""",
    _masked_attention,
    _fake_attention,
)
library.define(
    'count_fallback(Tensor q, str reason, str operator="attention") -> Tensor',
    lambda q, *why: count_fallback(q, *why).new_zeros(()),
    lambda q, *why: q.new_empty(()),
)
