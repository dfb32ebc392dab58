"""`wl.attention`: queries, keys and values that are each one strided tensor."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention import reference, scoring
from warploom.ops.attention.kernels.plan import LONG, plan_dense
from warploom.ops.attention.kernels.records import Settled
from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fields import Runtime
from warploom.ops.op import op
from warploom.runtime.checks import FLOATS, INDICES, check_axes, check_extent, check_flag, check_shape, check_tensor
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_range: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(scale * q @ k.mT) @ v, as [batch, heads, length, dim] that is stored [batch, length, heads, dim].

    q, k, v: [batch, heads, length, dim], with any strides. k and v may have fewer heads, and another length.
        v may have its own head size, which is then the result's.
    causal: the last query sees every key, and each one before it a key fewer.
    scale: 1 / sqrt(dim) by default.
    window: with causal, the most keys that a query sees, its own included.
    softcap: a scaled score s becomes softcap * tanh(s / softcap).
    sinks: [heads], one more score in each softmax, which has no value.
    key_range: integers [batch or 1, length, 2], each query's first and one-past-last key. With none it gives zeros.
    return_lse: return a pair, whose second is the natural log-sum-exp of the scores: fp32 [batch, heads, length].
    """
    if type(causal) is not bool or type(return_lse) is not bool:
        check_flag("causal", causal)
        check_flag("return_lse", return_lse)
        causal = bool(causal)
    if window is not None and not causal:
        raise ValueError("window needs causal=True; key_range can express a window on both sides")
    scale, softcap, window = scoring.checked(scale, softcap, window)
    variant = _WithLseCall if return_lse else AttentionCall
    return dispatch(variant(q, k, v, scale, softcap, window, causal, sinks, key_range))


@op("attention")
class AttentionCall(Call):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: scoring.Scale = None
    softcap: Runtime[float | None] = None
    window: int | None = None
    causal: bool = False
    sinks: Tensor | None = None
    key_range: Tensor | None = None

    paged, qv, returns_lse, settled = False, None, False, Settled.NOTHING  # for the planner, which PagedCall shares

    def check(self) -> None:
        q, k, v, key_range = self.q, self.k, self.v, self.key_range
        check_tensor("q", q, FLOATS)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, tensor, (q.dtype,), q.device, "q")
            check_axes(name, tensor, "batch", "heads", "length", "dim")
        batch, _, length, dim = q.shape
        check_shape("k", k, (batch, k.shape[1], k.shape[2], dim), "q's batch and head size")
        check_shape("v", v, (*k.shape[:3], v.shape[3]), "k's batch, heads and length")
        scoring.check_heads(q, "k", k.shape[1], self.sinks)
        if key_range is not None:
            check_tensor("key_range", key_range, INDICES, q.device, "q")
            shared = key_range.dim() == 3 and key_range.shape[0] == 1
            check_shape("key_range", key_range, (1 if shared else batch, length, 2), "batch or 1, q's length, 2")

    def check_limits(self) -> None:
        check_extent("q", self.q.shape[:3].numel(), "tokens times heads")
        check_extent("k", self.k.shape[2], "keys")

    def fallback_reason(self) -> str | None:
        return scoring.head_fallback_reason(self.q.shape[3], self.v.shape[3])

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.q.shape[:3], self.v.shape[3]), self.q.dtype

    def strides(self) -> tuple[int, ...]:
        _, heads, length, dim = self.result()[0]
        return length * heads * dim, dim, heads * dim, 1

    def _empty_lse(self) -> Tensor:
        return self.q.new_empty(self.q.shape[:3], dtype=exact_dtype(self.q.dtype))

    def reference(self) -> Any:
        out, lse = Call.empty(self), self._empty_lse()
        reference.attend(self, out, lse)
        return (out, lse) if self.returns_lse else out

    def plan(self, target: Target) -> Plan:
        return plan_dense(self.layouts(), target)

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        layouts = self.layouts()
        for length, keys in (1, LONG), (2, LONG), (9, LONG), (9, 2), (LONG, LONG):
            lengths = (layouts.q, length), (layouts.k, keys), (layouts.v, keys)
            q, k, v = (layout.narrow(0, 0, 1).narrow(2, 0, n) for layout, n in lengths)
            key_range = layouts.key_range and layouts.key_range.narrow(1, 0, length)
            yield from plan_dense(replace(layouts, q=q, k=k, v=v, key_range=key_range), target).kernels


@op("attention_with_lse", results=2)
class _WithLseCall(AttentionCall):
    returns_lse = True

    def empty(self) -> tuple[Tensor, Tensor]:
        return super().empty(), self._empty_lse()

    def launch(self, runner: Runner, addresses: list[int]) -> tuple[Tensor, Tensor]:
        lse = self._empty_lse()
        return runner.run([*addresses, lse.data_ptr()], self.numbers(), None), lse
