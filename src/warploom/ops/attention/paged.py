"""`wl.paged_attention` and `wl.append_kv`: keys and values in the pages of a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warploom.gemm.norm import NormLayout
from warploom.ops.attention.kernels.plan import plan_append, plan_paged
from warploom.ops.attention.problem import K_NORM, Q_NORM, Append, Paged, Settled, Tables
from warploom.ops.attention.reference import Packing, append, attend_pages, rotate
from warploom.ops.attention.rope import Rope, check_tables
from warploom.ops.attention.scoring import Scored, check_heads, checked_scoring, head_fallback_reason
from warploom.ops.call import LONG, Call, define, dispatch
from warploom.ops.norm.api import Norm
from warploom.ops.norm.reference import normalise
from warploom.runtime.alarm import WORD, Alarm
from warploom.runtime.checks import FLOATS, INDICES, check_axes, check_extent, check_flag, check_shape, check_tensor
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target

_NO_NORMS = (None, None, None, 0, 0) * 2  # torch.compile would take floats here for variables
_NO_ROPE = None, None, False
_SLOT_PAST_CACHE = Alarm(IndexError, "append_kv's slots held one past the end of k_pages, so its token was not stored")


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    *,
    query_starts: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qk_norm: Sequence[Norm] | None = None,
    rope: Rope | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    constant_tables: bool = False,
    constant_cache: bool = False,
) -> Tensor:
    """Causal attention of each sequence's last tokens to its pages. The result is [tokens, heads, dim], like q.

    k_pages, v_pages: [pages, page_size, kv_heads, dim].
    page_table: integers [sequences, most pages], each sequence's pages in order.
    kv_lengths: integers [sequences], this call's tokens included. A length of 0 gives zeros.
    query_starts: integers [sequences + 1], where each sequence's tokens start in q. Without it each has one.
    k, v: [tokens, kv_heads, dim], which are appended to the pages first.
    qk_norm, rope: a pair of Norms over the head, and then a Rope, for q and k. They need k and v.
    scale, window, softcap, sinks: as in `wl.attention`.
    constant_tables: a promise that no kernel still in flight writes page_table, kv_lengths or rope's tables. A call
        that appends single tokens then plans its work while the previous kernel ends.
    constant_cache: that promise, for k_pages and v_pages as well. Such a call then loads its first keys early too.
        An earlier call that appended to the same pages breaks it, unless an ordinary PyTorch kernel has run since.

    A page, length, start or position past its end raises IndexError on a CPU, and gives NaN on a GPU.
    """
    if type(constant_tables) is not bool or type(constant_cache) is not bool:
        check_flag("constant_tables", constant_tables)
        check_flag("constant_cache", constant_cache)
    if rope is not None and not isinstance(rope, Rope):
        raise TypeError(f"rope must be a wl.Rope, not {type(rope).__name__}")
    norms: Any = _NO_NORMS if qk_norm is None else _spread(qk_norm)
    tables: Any = _NO_ROPE if rope is None else (rope.cos, rope.sin, bool(rope.interleaved))
    rest: Any = *norms, *tables, *checked_scoring(scale, window, softcap), sinks
    kind = _SettledCacheCall if constant_cache else _SettledTablesCall if constant_tables else PagedCall
    return dispatch(kind(q, k_pages, v_pages, page_table, kv_lengths, query_starts, k, v, *rest))


def append_kv(k: Tensor, v: Tensor, k_pages: Tensor, v_pages: Tensor, slots: Tensor) -> None:
    """Write k and v [tokens, kv_heads, dim] into pages [pages, page_size, kv_heads, dim].

    slots: integers [tokens], each page * page_size + offset. A negative one is skipped. One past the cache raises
        IndexError: at once on a CPU, and on a GPU from the first call after it has run.
    """
    dispatch(AppendCall(k, v, k_pages, v_pages, slots))


def _spread(norms: Any) -> tuple[Any, ...]:
    if not isinstance(norms, (tuple, list)) or len(norms) != 2:
        raise TypeError("qk_norm must be a pair of wl.Norm, the first for q and the second for k")
    q, k = norms
    if not isinstance(q, Norm) or not isinstance(k, Norm):
        raise TypeError(f"qk_norm must be a pair of wl.Norm, not of {type(q).__name__} and {type(k).__name__}")
    return q._centre, q.weight, q.bias, q.eps, q.offset, k._centre, k.weight, k.bias, k.eps, k.offset


def _check_pages(name: str, tokens: Any, k_pages: Any, v_pages: Any) -> None:
    """`tokens` is q or k, which the pages must suit."""
    check_tensor(name, tokens, FLOATS)
    check_axes(name, tokens, "tokens", "heads", "dim")
    check_tensor("k_pages", k_pages, (tokens.dtype,), tokens.device, name)
    check_tensor("v_pages", v_pages, (tokens.dtype,), tokens.device, name)
    check_axes("k_pages", k_pages, "pages", "page_size", "kv_heads", "dim")
    check_shape("k_pages", k_pages, (*k_pages.shape[:3], tokens.shape[2]), f"{name}'s head size")
    check_shape("v_pages", v_pages, k_pages.shape, "that of k_pages")
    if k_pages.shape[1] == 0:
        raise ValueError(f"k_pages has shape {list(k_pages.shape)}, but page_size must be at least 1")


def _check_new(k: Any, v: Any, tokens: int, k_pages: Tensor) -> None:
    for name, tensor in (("k", k), ("v", v)):
        check_tensor(name, tensor, (k_pages.dtype,), k_pages.device, "k_pages")
        check_shape(name, tensor, (tokens, *k_pages.shape[2:]), "tokens, and the pages' heads and head size")


def _check_extents(name: str, tokens: Tensor, k_pages: Tensor) -> None:
    check_extent(name, tokens.shape[:2].numel(), "tokens times heads")
    check_extent("k_pages", k_pages.shape[:2].numel(), "slots")


@dataclass
class PagedCall(Scored, Call):
    q: Tensor
    k_pages: Tensor
    v_pages: Tensor
    page_table: Tensor
    kv_lengths: Tensor
    query_starts: Tensor | None
    k: Tensor | None
    v: Tensor | None
    q_centre: bool | None  # None without a norm
    q_weight: Tensor | None
    q_bias: Tensor | None
    q_eps: float
    q_offset: float
    k_centre: bool | None
    k_weight: Tensor | None
    k_bias: Tensor | None
    k_eps: float
    k_offset: float
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    settled = Settled.NOTHING  # a traced graph drops the promises
    operator = "paged_attention"
    names = ("q", "k_pages", "v_pages", "page_table", "kv_lengths", "query_starts", "k", "v",
             "q's norm's weight", "q's norm's bias", "k's norm's weight", "k's norm's bias",
             "rope's cos", "rope's sin", "sinks")  # fmt: skip

    def tensors(self) -> tuple[Any, ...]:
        return (self.q, self.k_pages, self.v_pages, self.page_table, self.kv_lengths, self.query_starts, self.k, self.v,
                self.q_weight, self.q_bias, self.k_weight, self.k_bias, self.cos, self.sin, self.sinks)  # fmt: skip

    def written(self) -> tuple[int, ...]:
        return () if self.k is None else (1, 2)

    def options(self) -> list[Any]:
        return [self.operator, self.q_centre, self.k_centre, self.interleaved, self.settled, self.choices()]

    def check(self) -> None:
        q = self.q
        _check_pages("q", q, self.k_pages, self.v_pages)
        check_heads(q, "k_pages", self.k_pages.shape[2], self.sinks)
        self._check_indices()
        if (self.k is None) != (self.v is None):
            raise ValueError("k and v must be given together")
        if self.k is not None:
            _check_new(self.k, self.v, q.shape[0], self.k_pages)
        elif self.q_centre is not None or self.cos is not None:
            raise ValueError("qk_norm and rope need k and v; to transform q alone, call the Norm or Rope on it")
        for name, tensor in zip(self.names[8:12], self.tensors()[8:12], strict=True):
            if tensor is not None:
                check_tensor(name, tensor, (q.dtype, torch.float32), q.device, "q")
                check_shape(name, tensor, q.shape[2:], "the head size")
        if self.cos is not None:
            check_tables(self.cos, self.sin, "q", q)

    def _check_indices(self) -> None:
        q, table = self.q, self.page_table
        check_tensor("page_table", table, INDICES, q.device, "q")
        check_axes("page_table", table, "sequences", "most pages")
        check_tensor("kv_lengths", self.kv_lengths, INDICES, q.device, "q")
        check_shape("kv_lengths", self.kv_lengths, table.shape[:1], "one for each row of page_table")
        if self.query_starts is not None:
            check_tensor("query_starts", self.query_starts, INDICES, q.device, "q")
            check_shape("query_starts", self.query_starts, (table.shape[0] + 1,), "one more than page_table's rows")
        elif q.shape[0] != table.shape[0]:
            raise ValueError(
                f"q has {q.shape[0]} tokens and page_table {table.shape[0]} sequences; "
                "without query_starts each sequence has one token"
            )

    def check_limits(self) -> None:
        _check_extents("q", self.q, self.k_pages)
        check_extent("page_table", self.page_table.shape[0] * self.q.shape[1], "sequences times heads")
        check_extent("page_table", self.page_table.shape[1] * self.k_pages.shape[1], "slots a sequence")
        if self.cos is not None:
            check_extent("rope's cos", self.cos.shape[0], "positions")

    def fallback_reason(self) -> str | None:
        return head_fallback_reason(self.q.shape[2])

    def plan(self, layouts: list[Any], device: Target) -> Plan:
        q, k_pages, v_pages, table, lengths, starts, k, v, q_weight, q_bias, k_weight, k_bias, cos, sin, sinks = layouts
        q_norm = None if self.q_centre is None else NormLayout(self.q_centre, q_weight, q_bias, Q_NORM)
        k_norm = None if self.k_centre is None else NormLayout(self.k_centre, k_weight, k_bias, K_NORM)
        rope = cos and Tables(cos, sin, self.interleaved)
        out = Layout.dense(len(layouts), q.shape, q.dtype)
        problem = Paged(
            q, k_pages, v_pages, table, lengths, starts, k, v, q_norm, k_norm, rope, self.scoring(sinks), out
        )
        return plan_paged(problem._replace(settled=self.settled) if k and not starts else problem, device)

    def other_sizes(self, layouts: list[Any]) -> Iterator[list[Any]]:
        if self.query_starts is not None:
            by_token = [self.names.index(name) for name in "qkv"]
            yield [t.narrow(0, 0, LONG) if t and t.slot in by_token else t for t in layouts]

    def empty(self) -> Tensor:
        return self.q.new_empty(self.q.shape)

    def reference(self) -> Tensor:
        q, k_pages, v_pages, table = self.q, self.k_pages, self.v_pages, self.page_table
        if not (len(q) and len(table)):
            return self.empty().zero_()
        packing = Packing(len(q), self.kv_lengths, self.query_starts)
        if q.is_cpu:
            packing.check(table, len(k_pages), k_pages.shape[1], self.cos, self.softmax())
        if not (k_pages.numel() and table.numel()):
            return packing.mark(self.empty(), slots=0)
        if self.k is not None and self.v is not None:
            q = self._prepare(q, packing, self.q_centre, self.q_weight, self.q_bias, self.q_eps, self.q_offset)
            k = self._prepare(self.k, packing, self.k_centre, self.k_weight, self.k_bias, self.k_eps, self.k_offset)
            append(k, self.v, k_pages, v_pages, packing.slots(table, *k_pages.shape[:2]))
        return attend_pages(q, k_pages, v_pages, table, packing, self.softmax())

    def _prepare(self, x: Tensor, packing: Packing, centre: bool | None, *norm: Any) -> Tensor:
        """The norm and the rotation, with one rounding."""
        h = x.to(exact_dtype(x.dtype))
        if centre is not None:
            h = normalise(h, centre, *norm)
        if self.cos is not None and self.sin is not None:
            h = rotate(h, packing.positions, self.cos, self.sin, self.interleaved)
        return h.to(x.dtype)

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        operator = torch.ops.warploom.paged_attention if self.k is None else torch.ops.warploom.append_and_attend
        return operator, tuple(getattr(self, field) for field in _PAGED_FIELDS)

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        numbers = self.factor(), self.softcap or 0.0, self.q_eps, self.q_offset, self.k_eps, self.k_offset
        return runner(addresses, numbers, None)


class _SettledTablesCall(PagedCall):
    settled = Settled.TABLES


class _SettledCacheCall(PagedCall):
    settled = Settled.CACHE


@dataclass
class AppendCall(Call):
    k: Tensor
    v: Tensor
    k_pages: Tensor
    v_pages: Tensor
    slots: Tensor

    operator = "append_kv"
    names = "k", "v", "k_pages", "v_pages", "slots"

    def tensors(self) -> tuple[Any, ...]:
        return self.k, self.v, self.k_pages, self.v_pages, self.slots

    def written(self) -> tuple[int, ...]:
        return 2, 3

    def options(self) -> list[Any]:
        return [self.operator]

    def check(self) -> None:
        k = self.k
        _check_pages("k", k, self.k_pages, self.v_pages)
        _check_new(k, self.v, k.shape[0], self.k_pages)
        check_tensor("slots", self.slots, INDICES, k.device, "k")
        check_shape("slots", self.slots, k.shape[:1], "one for each token of k")

    def check_limits(self) -> None:
        _check_extents("k", self.k, self.k_pages)

    def fallback_reason(self) -> str | None:
        return head_fallback_reason(self.k.shape[2])

    def plan(self, layouts: list[Any], device: Target) -> Plan:
        return plan_append(Append._make((*layouts, Layout.dense(len(layouts), (1,), WORD))))

    def empty(self) -> None:
        return None

    def reference(self) -> None:
        _SLOT_PAST_CACHE.sound_if(self.slots >= self.k_pages.shape[:2].numel())
        append(*self.tensors())

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return torch.ops.warploom.append_kv, self.tensors()

    def launch(self, runner: Runner, addresses: list[int]) -> None:
        runner([*addresses, _SLOT_PAST_CACHE.address(runner.index)], (), self.k_pages)


_PAGED_FIELDS = PagedCall.__match_args__
_READ, _WRITTEN = "Tensor k_pages, Tensor v_pages", "Tensor(a!) k_pages, Tensor(b!) v_pages"
_REST = """Tensor page_table, Tensor kv_lengths, Tensor? query_starts, Tensor? k, Tensor? v,
    bool? q_centre, Tensor? q_weight, Tensor? q_bias, float q_eps, float q_offset,
    bool? k_centre, Tensor? k_weight, Tensor? k_bias, float k_eps, float k_offset,
    Tensor? cos, Tensor? sin, bool interleaved, float? scale, int? window, float? softcap, Tensor? sinks"""
define(f"paged_attention(Tensor q, {_READ}, {_REST}) -> Tensor", PagedCall)
define(f"append_and_attend(Tensor q, {_WRITTEN}, {_REST}) -> Tensor", PagedCall)
define(f"append_kv(Tensor k, Tensor v, {_WRITTEN}, Tensor slots) -> ()", AppendCall)
