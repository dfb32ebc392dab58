"""The meaning of the attention operators, in plain PyTorch. No value is read from a GPU, so a graph can capture it.

A `call` is an AttentionCall or a PagedCall.
"""

import math
from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention.scoring import scale_of
from warploom.runtime.checks import check_indices
from warploom.runtime.integers import ceil_div
from warploom.runtime.precision import exact_dtype

_STEP_ELEMENTS = 2**24  # of scores or gathered keys at a time, so that memory does not grow with length squared
_MOST_TILE_TOKENS = 128


def _causal_range(positions: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    """The first and one-past-last key of the queries at these positions."""
    end = positions + 1
    return torch.zeros_like(end) if window is None else end - window, end


def _attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor, end: Tensor, call: Any) -> tuple[Tensor, Tensor]:
    """The result and log-sum-exp, unrounded. Tensors are [batch, heads, length, dim], ranges [batch or 1, length]."""
    (batch, heads, length, dim), (_, kv_heads, keys, v_dim) = q.shape, v.shape
    exact, rows = exact_dtype(q.dtype), heads // kv_heads * length
    key = torch.arange(keys, device=q.device)
    hidden = ((key < first[..., None]) | (key >= end[..., None]))[:, None]
    scores = q.to(exact).reshape(batch, kv_heads, rows, dim) @ k.to(exact).mT
    scores = scores.view(batch, heads, length, keys) * scale_of(call)[0]
    if call.softcap is not None:
        scores = torch.tanh(scores / call.softcap) * call.softcap
    sinks = scores.new_full((1,), -math.inf) if call.sinks is None else call.sinks.to(exact)
    scores = torch.cat(
        (scores.masked_fill(hidden, -math.inf), sinks[:, None, None].expand(batch, heads, length, 1)), -1
    )
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top.masked_fill(top == -math.inf, 0)).exp_()
    total = weights.sum(-1, keepdim=True)
    values = v.to(exact).masked_fill(hidden.all(2)[..., None], 0)  # a weight of zero would not cancel NaN
    out = (weights[..., :keys].reshape(batch, kv_heads, rows, keys) @ values).view(batch, heads, length, v_dim)
    return (out / total).masked_fill(hidden.all(-1, keepdim=True), 0), (top + total.log())[..., 0]


def attend(call: Any, out: Tensor, lse: Tensor) -> None:
    q, k, v, key_range = call.q, call.k, call.v, call.key_range
    (batch, heads, length, _), keys = q.shape, k.shape[2]
    positions = torch.arange(keys - length, keys, device=q.device)[None]
    first, end = _causal_range(positions if call.causal else torch.full_like(positions, keys - 1), call.window)
    if key_range is not None:
        first, end = first.maximum(key_range[..., 0]), end.minimum(key_range[..., 1])
    k, v = k.to(exact_dtype(k.dtype)), v.to(exact_dtype(v.dtype))
    step = max(1, _STEP_ELEMENTS // max(1, batch * heads * keys))
    for start in range(0, length, step):
        rows = slice(start, start + step)
        out[:, :, rows], lse[:, :, rows] = _attend(q[:, :, rows], k, v, first[:, rows], end[:, rows], call)


def rotate(x: Tensor, positions: Tensor, rope: Any) -> Tensor:
    exact, (rows, half) = exact_dtype(x.dtype), rope.cos.shape
    wanted = positions.reshape(-1).long()
    found = wanted.clamp(0, rows - 1)
    cos, sin = (
        table[found].to(exact).masked_fill((found != wanted)[:, None], math.nan).view(*positions.shape, 1, half)
        for table in (rope.cos, rope.sin)
    )
    left, right = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if rope.interleaved else (slice(half), slice(half, 2 * half))
    )
    out = x.clone(memory_format=torch.contiguous_format)
    a, b = x[..., left].to(exact), x[..., right].to(exact)
    out[..., left], out[..., right] = a * cos - b * sin, b * cos + a * sin
    return out


def append(k: Tensor, v: Tensor, k_pages: Tensor, v_pages: Tensor, slots: Tensor) -> None:
    """Selecting tokens would synchronise. A skipped one repeats a kept one instead, or rewrites slot 0 as it is."""
    (pages, page_size), slots = k_pages.shape[:2], slots.long()
    if not pages or not len(slots):
        return
    kept = slots >= 0
    if not (slots.is_cpu and torch.jit.is_tracing()):  # a trace keeps none of our checks, so there indexing must raise
        kept = kept & (slots < pages * page_size)
    source = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
    slots = torch.where(kept.any(), slots[source], 0)
    for new, cache in ((k, k_pages), (v, v_pages)):
        cache[slots // page_size, slots % page_size] = torch.where(kept.any(), new[source], cache[0, 0])


class Packing:
    """Where each token of a packed batch stands. There is at least one sequence."""

    def __init__(self, tokens: int, kv_lengths: Tensor, query_starts: Tensor | None) -> None:
        self.tokens, self.sequences, self.lengths = tokens, len(kv_lengths), kv_lengths
        marks = torch.arange(tokens + 1, device=kv_lengths.device)
        starts = marks if query_starts is None else query_starts.long()
        self.bad_starts = (starts < torch.cat((marks[:1], starts[:-1]))) | (starts > tokens)
        self.starts = starts.masked_fill(self.bad_starts.any(), 0).contiguous()  # so that nothing is appended
        self.token = marks[:-1]
        found = torch.searchsorted(self.starts, self.token, right=True) - 1
        self.sequence = found.clamp(0, self.sequences - 1)
        positions = kv_lengths[self.sequence].clamp(min=0) - (self.starts[self.sequence + 1] - self.token)
        self.positions = positions.masked_fill(found != self.sequence, -1)  # negative for padding

    def check(self, call: Any) -> None:
        """Refuses the indices that some token uses, if they are past their ends."""
        page_table, (pages, page_size, _, _) = call.page_table, call.k_pages.shape
        check_indices(
            "query_starts", self.bad_starts, f"is below 0 or the start before it, or past q's {self.tokens} tokens"
        )
        counts, slots = self.starts.diff(), page_table.shape[1] * page_size
        lengths = self.lengths.long().clamp(min=0).masked_fill(counts == 0, 0)
        check_indices("kv_lengths", lengths > slots, f"is above the {slots} slots that a row of page_table lists")
        if call.rope is not None:
            rows = len(call.rope.cos)
            check_indices("kv_lengths", lengths > rows, f"is above the {rows} positions of rope's tables")
        first, _ = _causal_range(lengths - counts, call.window)
        begins = torch.arange(0, slots, page_size, device=lengths.device)
        used = (begins < lengths[:, None]) & (begins + page_size > first[:, None])
        check_indices("page_table", used & (page_table >= pages), f"is past the {pages} pages of k_pages")

    def slots(self, page_table: Tensor, pages: int, page_size: int) -> Tensor:
        """Each token's place in the cache, which is outside it where the token has none."""
        columns = self.positions // page_size
        listed = columns.clamp(0, page_table.shape[1] - 1)
        page = page_table[self.sequence, listed].long().clamp(-1, pages)
        return (page * page_size + self.positions % page_size).masked_fill(listed != columns, -1)

    def mark(self, out: Tensor, slots: int) -> Tensor:
        """Gives padding zeros, and NaN to tokens that have no place among so many slots a sequence."""
        lost = (self.positions >= slots) | self.bad_starts.any()
        return out.masked_fill_((self.positions < 0)[:, None, None], 0).masked_fill_(lost[:, None, None], math.nan)

    def tiles(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Cut the sequences' tokens into equal tiles, whose number has a bound that the host knows.

        Returns each tile's sequence, its tokens, their positions, and each token's place among all the tiles' rows.
        """
        size = min(_MOST_TILE_TOKENS, ceil_div(self.tokens, self.sequences))
        count = min(self.tokens, (self.tokens + self.sequences * (size - 1)) // size)
        needed = (self.starts.diff() + size - 1) // size
        shifts = (needed.cumsum(0) - needed) * size - self.starts[:-1]  # from a token to its row
        sequence = torch.searchsorted(needed.cumsum(0), self.token[:count], right=True).clamp(max=self.sequences - 1)
        token = torch.arange(count * size, device=shifts.device).view(count, size) - shifts[sequence, None]
        spare = token >= self.starts[sequence + 1, None]
        token = token.clamp(0, self.tokens - 1)
        rows = (self.token + shifts[self.sequence]).clamp(0, count * size - 1)
        return sequence, token, self.positions[token].masked_fill(spare, -1), rows


def _gather(cache: Tensor, table: Tensor, missing: float) -> Tensor:
    """[sequences, kv_heads, keys, dim], with `missing` for a page that is outside the cache."""
    found = table.clamp(0, len(cache) - 1)
    return cache[found].masked_fill_((found != table)[..., None, None, None], missing).flatten(1, 2).transpose(1, 2)


def attend_pages(q: Tensor, call: Any, packing: Packing) -> Tensor:
    k_pages, v_pages, page_table = call.k_pages, call.v_pages, call.page_table
    q = q if call.qv is None else torch.cat((q, call.qv), -1)
    (_, heads, dim), (_, page_size, kv_heads, v_dim) = q.shape, v_pages.shape
    sequence, token, positions, rows = packing.tiles()
    per_key = max(heads * token.shape[1], kv_heads * max(dim, v_dim))
    step = max(1, _STEP_ELEMENTS // (page_table.shape[1] * page_size * per_key))
    out = q.new_empty((*token.shape, heads, v_dim))
    for start in range(0, len(sequence), step):
        tiles = slice(start, start + step)
        table = page_table[sequence[tiles]].long()
        k, v = _gather(k_pages, table, math.nan), _gather(v_pages, table, 0)  # only a key can be masked
        k = k if call.qv is None else torch.cat((k, v), -1)
        part, _ = _attend(q[token[tiles]].transpose(1, 2), k, v, *_causal_range(positions[tiles], call.window), call)
        out[tiles] = part.transpose(1, 2)
    return packing.mark(out.flatten(0, 1)[rows], page_table.shape[1] * page_size)
