"""Checked calls as the planner sees them: layouts and options, and no tensors.

A call's addresses are its tensors, then `out`, then the scratch. No result is empty, but there may be no keys.
"""

from enum import IntEnum
from typing import NamedTuple

from warploom.gemm.norm import NormLayout
from warploom.runtime.layout import Layout

SMALLEST_HEAD, LARGEST_HEAD, HEAD_STEP = 32, 256, 8
SCALE, SOFTCAP = 0, 1  # the first of a call's numbers
LONG = 1 << 18  # tokens, past which no other kernel is chosen


class Scoring(NamedTuple):
    positive_scale: bool
    capped: bool
    window: int | None
    sinks: Layout | None  # [heads]


class Tables(NamedTuple):
    cos: Layout  # [positions, rotated dim / 2], like sin
    sin: Layout
    interleaved: bool


class Dense(NamedTuple):
    q: Layout  # [batch, heads, length, dim], like k and v
    k: Layout
    v: Layout
    key_range: Layout | None  # [batch or 1, length, 2]
    causal: bool
    scoring: Scoring
    lse: Layout | None  # dense [batch, heads, length]
    out: Layout  # dense [batch, length, heads, dim]


class Settled(IntEnum):
    """What a call that appends single tokens may read before the previous kernel ends. Each includes those before."""

    NOTHING = 0
    TABLES = 1  # the page table, the lengths and RoPE's tables
    CACHE = 2


class Paged(NamedTuple):
    q: Layout  # [tokens, heads, dim]
    k_pages: Layout  # [pages, page_size, kv_heads, dim], like v_pages
    v_pages: Layout
    page_table: Layout  # [sequences, most pages]
    kv_lengths: Layout  # [sequences]
    query_starts: Layout | None  # [sequences + 1]
    k: Layout | None  # [tokens, kv_heads, dim], like v
    v: Layout | None
    q_norm: NormLayout | None
    k_norm: NormLayout | None
    rope: Tables | None
    scoring: Scoring
    out: Layout  # dense [tokens, heads, dim]
    settled: Settled = Settled.NOTHING


class Append(NamedTuple):
    k: Layout  # [tokens, kv_heads, dim], like v
    v: Layout
    k_pages: Layout
    v_pages: Layout
    slots: Layout  # [tokens]
    alarm: Layout  # the word that reports a slot past the cache


class Rotate(NamedTuple):
    x: Layout  # [..., heads, dim]
    positions: Layout  # expanded to x's leading dimensions
    rope: Tables
    out: Layout  # dense, of x's shape
