"""`wl.paged_attention` and `wl.append_kv`: keys and values in the pages of a cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from warploom.ops.attention import scoring
from warploom.ops.attention.kernels.plan import LONG, plan_append, plan_paged
from warploom.ops.attention.kernels.records import Settled
from warploom.ops.attention.reference import Packing, append, attend_pages, rotate
from warploom.ops.attention.rope import Rope, check_rope
from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fallback import all_plain
from warploom.ops.fields import Eager, Mutable, Runtime
from warploom.ops.norm.api import Norm, check_parameters, normalise
from warploom.ops.op import op
from warploom.runtime.alarm import Alarm
from warploom.runtime.checks import FLOATS, INDICES, check_axes, check_extent, check_flag, check_shape, check_tensor
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target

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
    qv: Tensor | None = None,
    qk_norm: Sequence[Norm] | None = None,
    v_norm: Norm | None = None,
    rope: Rope | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    constant_tables: bool = False,
    constant_cache: bool = False,
) -> Tensor:
    """Causal attention of each sequence's last tokens to its pages. The result is [tokens, heads, v's dim].

    q: [tokens, heads, dim].
    k_pages, v_pages: [pages, page_size, kv_heads, dim]. v_pages may have its own dim. If it is a view of the first
        columns of k_pages, those are read once, and any v must be the same view of k.
    page_table: integers [sequences, most pages], each sequence's pages in order.
    kv_lengths: integers [sequences], this call's tokens included. A length of 0 gives zeros.
    query_starts: integers [sequences + 1], where each sequence's tokens start in q. Without it each has one.
    k, v: [tokens, kv_heads, dim], which are appended to the pages first.
    qv: [tokens, heads, v's dim], for latent attention, whose scores are q @ k.mT + qv @ v.mT.
    qk_norm, rope: a pair of Norms over the head, and then a Rope, for q and any k.
    v_norm: a Norm over the head, for v.
    scale, window, softcap, sinks: as in `wl.attention`. The default scale counts the columns of q and qv together.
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
    if v_norm is not None and not isinstance(v_norm, Norm):
        raise TypeError(f"v_norm must be a wl.Norm, not {type(v_norm).__name__}")
    if _begins(k_pages, v_pages) and qv is qk_norm is v_norm is rope is None and _can_split(q, k, v, k_pages, v_pages):
        width = v_pages.shape[-1]
        q, qv, k_pages, k = q[..., width:], q[..., :width], k_pages[..., width:], k if k is None else k[..., width:]
    q_norm, k_norm = (None, None) if qk_norm is None else _checked_pair(qk_norm)
    scale, softcap, window = scoring.checked(scale, softcap, window)
    settled = Settled.CACHE if constant_cache else Settled.TABLES if constant_tables else Settled.NOTHING
    variant = PagedCall if k is None else _AppendingCall
    return dispatch(
        variant(q, k_pages, v_pages, page_table, kv_lengths, query_starts, k, v, scale, softcap, window, q_norm, k_norm,
                rope, sinks, qv, v_norm, settled)
    )  # fmt: skip


def append_kv(k: Tensor, v: Tensor, k_pages: Tensor, v_pages: Tensor, slots: Tensor) -> None:
    """Write k and v [tokens, kv_heads, dim] into pages [pages, page_size, kv_heads, dim].

    slots: integers [tokens], each page * page_size + offset. A negative one is skipped. One past the cache raises
        IndexError: at once on a CPU, and on a GPU from the first call after it has run.
    """
    if _begins(k_pages, v_pages) and _begins(k, v) and k.shape[-1] == k_pages.shape[-1]:
        k, k_pages = k[..., v.shape[-1] :], k_pages[..., v_pages.shape[-1] :]
    dispatch(AppendCall(k, v, k_pages, v_pages, slots))


def _begins(whole: Any, part: Any) -> bool:
    """Whether `part` is a view of some of the first columns of `whole`. torch.compile cannot tell."""
    if is_dynamo_compiling() or not (isinstance(whole, Tensor) and isinstance(part, Tensor)):
        return False
    return (
        part.shape != whole.shape
        and part.shape[:-1] == whole.shape[:-1]
        and part.shape < whole.shape
        and all_plain((whole, part))
        and part.untyped_storage() is whole.untyped_storage()
        and (part.storage_offset(), part.stride(), part.dtype) == (whole.storage_offset(), whole.stride(), whole.dtype)
    )


def _can_split(q: Any, k: Any, v: Any, k_pages: Tensor, v_pages: Tensor) -> bool:
    """Into latent attention over the keys' other columns. Otherwise the values are read again, or the checks object."""
    if not isinstance(q, Tensor) or k_pages.dim() != 4 or q.shape[-1:] != k_pages.shape[-1:]:
        return False
    dim, width = k_pages.shape[3], v_pages.shape[3]
    if k is None:
        return scoring.head_fallback_reason(dim - width, width, latent=True) is None
    return _begins(k, v) and k.shape[-1] == dim


def _checked_pair(norms: Any) -> tuple[Norm, Norm]:
    if not isinstance(norms, (tuple, list)) or len(norms) != 2:
        raise TypeError("qk_norm must be a pair of wl.Norm, the first for q and the second for k")
    q, k = norms
    if not isinstance(q, Norm) or not isinstance(k, Norm):
        raise TypeError(f"qk_norm must be a pair of wl.Norm, not of {type(q).__name__} and {type(k).__name__}")
    return q, k


def _check_pages(name: str, tokens: Any, k_pages: Any, v_pages: Any) -> None:
    """`tokens` is q or k, which the pages must suit."""
    check_tensor(name, tokens, FLOATS)
    check_axes(name, tokens, "tokens", "heads", "dim")
    check_tensor("k_pages", k_pages, (tokens.dtype,), tokens.device, name)
    check_tensor("v_pages", v_pages, (tokens.dtype,), tokens.device, name)
    check_axes("k_pages", k_pages, "pages", "page_size", "kv_heads", "dim")
    check_shape("k_pages", k_pages, (*k_pages.shape[:3], tokens.shape[2]), f"{name}'s head size")
    check_axes("v_pages", v_pages, "pages", "page_size", "kv_heads", "dim")
    check_shape("v_pages", v_pages, (*k_pages.shape[:3], v_pages.shape[3]), "that of k_pages, but for the head size")
    if k_pages.shape[1] == 0:
        raise ValueError(f"k_pages has shape {list(k_pages.shape)}, but page_size must be at least 1")


def _check_new(k: Any, v: Any, tokens: int, k_pages: Tensor, v_pages: Tensor) -> None:
    for name, tensor, pages in ("k", k, k_pages), ("v", v, v_pages):
        check_tensor(name, tensor, (k_pages.dtype,), k_pages.device, "k_pages")
        check_shape(name, tensor, (tokens, *pages.shape[2:]), "tokens, and the pages' heads and head size")


def _check_extents(name: str, tokens: Tensor, k_pages: Tensor) -> None:
    check_extent(name, tokens.shape[:2].numel(), "tokens times heads")
    check_extent("k_pages", k_pages.shape[:2].numel(), "slots")


def _prepare(x: Tensor, norm: Norm | None, rope: Rope | None, positions: Tensor) -> Tensor:
    """The norm and the rotation, unrounded."""
    x = x.to(exact_dtype(x.dtype))
    x = normalise(x, norm) if norm else x
    return rotate(x, positions, rope) if rope else x


@op("paged_attention")
class PagedCall(Call):
    q: Tensor
    k_pages: Tensor
    v_pages: Tensor
    page_table: Tensor
    kv_lengths: Tensor
    query_starts: Tensor | None
    k: Tensor | None
    v: Tensor | None
    scale: scoring.Scale
    softcap: Runtime[float | None]
    window: int | None
    q_norm: Annotated[Norm | None, "q's norm"]
    k_norm: Annotated[Norm | None, "k's norm"]
    rope: Rope | None
    sinks: Tensor | None
    qv: Tensor | None = None
    v_norm: Annotated[Norm | None, "v's norm"] = None
    settled: Eager[Settled] = Settled.NOTHING

    paged, causal, key_range, returns_lse = True, True, None, False  # for the planner, which AttentionCall shares

    def check(self) -> None:
        q = self.q
        _check_pages("q", q, self.k_pages, self.v_pages)
        scoring.check_heads(q, "k_pages", self.k_pages.shape[2], self.sinks)
        self._check_indices()
        if (self.k is None) != (self.v is None):
            raise ValueError("k and v must be given together")
        if self.k is not None:
            _check_new(self.k, self.v, q.shape[0], self.k_pages, self.v_pages)
        elif self.v_norm is not None:
            raise ValueError("v_norm needs k and v: it is applied to the values that are appended")
        if self.qv is not None:
            check_tensor("qv", self.qv, (q.dtype,), q.device, "q")
            check_shape("qv", self.qv, self.result()[0], "q's tokens and heads, and the head size of v_pages")
        check_parameters("v's norm", self.v_norm, "v_pages", self.v_pages, "v's head size")
        check_parameters("q's norm", self.q_norm, "q", q, "the head size")
        check_parameters("k's norm", self.k_norm, "q", q, "the head size")
        if self.rope is not None:
            check_rope(self.rope, "q", q)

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
        if self.rope is not None:
            check_extent("rope's cos", self.rope.cos.shape[0], "positions")

    def fallback_reason(self) -> str | None:
        return scoring.head_fallback_reason(self.q.shape[2], self.v_pages.shape[3], self.qv is not None)

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.q.shape[:2], self.v_pages.shape[3]), self.q.dtype

    def reference(self) -> Tensor:
        q, k_pages, v_pages, table = self.q, self.k_pages, self.v_pages, self.page_table
        if not (len(q) and len(table)):
            return self.empty().zero_()
        packing = Packing(len(q), self.kv_lengths, self.query_starts)
        if q.is_cpu:
            packing.check(self)
        if not (k_pages.numel() and table.numel()):
            return packing.mark(self.empty(), slots=0)
        rope, positions = self.rope, packing.positions
        if self.k is not None and self.v is not None:
            k, v = _prepare(self.k, self.k_norm, rope, positions), _prepare(self.v, self.v_norm, None, positions)
            append(k.to(q.dtype), v.to(q.dtype), k_pages, v_pages, packing.slots(table, *k_pages.shape[:2]))
        prepared = _prepare(q, self.q_norm, rope, positions)
        if rope and rope.query_scale is not None:
            prepared = prepared * rope.query_scale[positions.clamp(0, len(rope.cos) - 1), None, None]
        return attend_pages(prepared.to(q.dtype), self, packing)

    def plan(self, target: Target) -> Plan:
        return plan_paged(self.layouts(), target)

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        if (layouts := self.layouts()).query_starts:
            given = ((name, getattr(layouts, name)) for name in ("q", "k", "v", "qv"))
            longer = {name: layout.narrow(0, 0, LONG) for name, layout in given if layout}
            yield from plan_paged(replace(layouts, **longer), target).kernels


@op("append_and_attend")
class _AppendingCall(PagedCall):
    k_pages: Mutable[Tensor]
    v_pages: Mutable[Tensor]


@op("append_kv", results=0)
class AppendCall(Call):
    k: Tensor
    v: Tensor
    k_pages: Mutable[Tensor]
    v_pages: Mutable[Tensor]
    slots: Tensor

    def check(self) -> None:
        k = self.k
        _check_pages("k", k, self.k_pages, self.v_pages)
        _check_new(k, self.v, k.shape[0], self.k_pages, self.v_pages)
        check_tensor("slots", self.slots, INDICES, k.device, "k")
        check_shape("slots", self.slots, k.shape[:1], "one for each token of k")

    def check_limits(self) -> None:
        _check_extents("k", self.k, self.k_pages)

    def fallback_reason(self) -> str | None:
        return scoring.head_fallback_reason(self.k.shape[2], self.v.shape[2])

    def reference(self) -> None:
        _SLOT_PAST_CACHE.sound_if(self.slots >= self.k_pages.shape[:2].numel())
        append(*self.tensors())

    def plan(self, target: Target) -> Plan:
        return plan_append(self.layouts())

    def launch(self, runner: Runner, addresses: list[int]) -> None:
        runner.run([*addresses, _SLOT_PAST_CACHE.address(runner.index)], (), self.k_pages)
