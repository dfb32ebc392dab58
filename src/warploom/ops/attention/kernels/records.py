"""Attention's tensors as the structs that indexing.cuh and norm_rope.cuh read."""

from enum import IntEnum
from typing import Any

from warploom.ops.norm.plan import norm_layout
from warploom.runtime.arguments import Address, Long, Record, view
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.layout import VECTOR, Layout


class Settled(IntEnum):
    """What a call that appends single tokens may read before the previous kernel ends. Each includes those before."""

    NOTHING = 0
    TABLES = 1  # the page table, the lengths and RoPE's tables
    CACHE = 2


def by_token(tensor: Layout) -> Layout:
    """[batch, heads, length, dim] as [batch, length, heads, dim]."""
    (batch, heads, length, dim), (outer, head, token, column) = tensor.shape, tensor.strides
    return tensor._replace(shape=(batch, length, heads, dim), strides=(outer, token, head, column))


def heads(name: str, tensor: Layout) -> Record:
    """[..., heads, dim], with a batch or page and a token before those."""
    outer, token, head, column = (0, 0, *tensor.strides)[-4:]
    return Record(
        name,
        VECTORS=tensor.whole_vectors(VECTOR),
        data=Address.of(tensor),
        outer_stride=Long(outer),
        token_stride=Long(token),
        head_stride=Long(head),
        column_stride=Long(column),
    )


def indices(name: str, tensor: Layout, constant: bool = False) -> Record:
    strides = (*tensor.expand(tensor.shape).strides, 0, 0)[:3]
    return Record(name, CONSTANT=constant, data=Address.of(tensor), strides=list(map(Long, strides)))


def max_keys(call: Any) -> int:
    if not call.paged:
        return call.k.shape[2]
    return min(call.page_table.shape[1] * call.k_pages.shape[1], MAX_EXTENT)


def batch(call: Any) -> Record:
    if not call.paged:
        sequences, _, tokens, _ = call.q.shape
        return Record("Batch", PAGED=False, VARLEN=False, sequences=sequences, tokens=tokens, keys=max_keys(call))
    return Record(
        "Batch",
        PAGED=True,
        VARLEN=bool(call.query_starts),
        table=indices("PageTable", call.page_table, bool(call.settled)),
        lengths=indices("Lengths", call.kv_lengths, bool(call.settled)),
        starts=call.query_starts and indices("Starts", call.query_starts),
        sequences=call.kv_lengths.shape[0],
        tokens=call.q.shape[0],
        keys=max_keys(call),
        pages=call.k_pages.shape[0],
        PAGE_SIZE=call.k_pages.shape[1],
    )


def _norm(name: str, norm: Any) -> Record:
    return layout.record(name) if (layout := norm_layout(norm)) else Record("NoNorm", unused=0)


def qkv(call: Any, q: Layout | None = None, q_out: Layout | None = None) -> Record:
    """The call's new K and V, and any Q that is to be transformed into q_out, with their norms and RoPE."""
    names = "k", "v", "q_norm", "k_norm", "v_norm", "rope"
    k, v, q_norm, k_norm, v_norm, rope = (getattr(call, name, None) for name in names)
    tables = Record(
        "Rope",
        ROTATES=bool(rope),
        INTERLEAVED=bool(rope and rope.interleaved),
        cos=rope and view("Cosines", rope.cos, general=True),
        sin=rope and view("Sines", rope.sin, general=True),
        scales=rope and rope.query_scale and view("QueryScales", rope.query_scale, general=True),
        positions=min(rope.cos.shape[0], MAX_EXTENT) if rope else 0,
        pairs=rope.cos.shape[1] if rope else 0,
    )
    return Record(
        "Qkv",
        q=q and heads("NewQ", q),
        q_out=q_out and heads("PreparedQ", q_out),
        k=k and heads("NewK", k),
        v=v and heads("NewV", v),
        q_norm=_norm("Q", q_norm),
        k_norm=_norm("K", k_norm),
        v_norm=v_norm and _norm("V", v_norm),
        rope=tables,
    )
