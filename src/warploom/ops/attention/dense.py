"""`wl.attention`: queries, keys and values that are each one strided tensor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention import reference
from warploom.ops.attention.kernels.plan import plan_dense
from warploom.ops.attention.problem import Dense
from warploom.ops.attention.scoring import Scored, check_heads, checked_scoring, head_fallback_reason
from warploom.ops.call import LONG, Call, define, dispatch
from warploom.runtime.checks import FLOATS, INDICES, check_axes, check_extent, check_flag, check_shape, check_tensor
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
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
        causal, return_lse = bool(causal), bool(return_lse)
    if window is not None and not causal:
        raise ValueError("window needs causal=True; key_range can express a window on both sides")
    scale, window, softcap = checked_scoring(scale, window, softcap)
    return dispatch(AttentionCall(q, k, v, causal, scale, window, softcap, sinks, key_range, return_lse))


@dataclass
class AttentionCall(Scored, Call):
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    key_range: Tensor | None = None
    return_lse: bool = False

    operator = "attention"
    names = "q", "k", "v", "sinks", "key_range"

    def tensors(self) -> tuple[Any, ...]:
        return self.q, self.k, self.v, self.sinks, self.key_range

    def options(self) -> list[Any]:
        return [self.operator, self.causal, self.return_lse, self.choices()]

    def check(self) -> None:
        q, k, v, key_range = self.q, self.k, self.v, self.key_range
        check_tensor("q", q, FLOATS)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, tensor, (q.dtype,), q.device, "q")
            check_axes(name, tensor, "batch", "heads", "length", "dim")
        batch, _, length, dim = q.shape
        check_shape("k", k, (batch, k.shape[1], k.shape[2], dim), "q's batch and head size")
        check_shape("v", v, (*k.shape[:3], v.shape[3]), "k's batch, heads and length")
        check_heads(q, "k", k.shape[1], self.sinks)
        if key_range is not None:
            check_tensor("key_range", key_range, INDICES, q.device, "q")
            shared = key_range.dim() == 3 and key_range.shape[0] == 1
            check_shape("key_range", key_range, (1 if shared else batch, length, 2), "batch or 1, q's length, 2")

    def check_limits(self) -> None:
        check_extent("q", self.q.shape[:3].numel(), "tokens times heads")
        check_extent("k", self.k.shape[2], "keys")

    def fallback_reason(self) -> str | None:
        dim, v_dim = self.q.shape[3], self.v.shape[3]
        return (
            head_fallback_reason(dim) if dim == v_dim else f"v's head size is {v_dim}, and the kernels need q's, {dim}"
        )

    def plan(self, layouts: list[Any], device: Target) -> Plan:
        q, k, v, sinks, key_range = layouts
        batch, heads, length, dim = q.shape
        lse = Layout.dense(len(layouts), (batch, heads, length), torch.float32) if self.return_lse else None
        out = Layout.dense(len(layouts) + self.return_lse, (batch, length, heads, dim), q.dtype)
        return plan_dense(Dense(q, k, v, key_range, self.causal, self.scoring(sinks), lse, out), device)

    def other_sizes(self, layouts: list[Any]) -> Iterator[list[Any]]:
        q, k, v, sinks, key_range = layouts
        for length, keys in (1, LONG), (2, LONG), (9, LONG), (9, 2), (LONG, LONG):
            sized = (t.narrow(0, 0, 1).narrow(2, 0, n) for t, n in ((q, length), (k, keys), (v, keys)))
            yield [*sized, sinks, key_range and key_range.narrow(1, 0, length)]

    def strides(self) -> tuple[int, ...]:
        (_, heads, length, _), dim = self.q.shape, self.v.shape[3]
        return length * heads * dim, dim, heads * dim, 1

    def _out(self) -> Tensor:
        return self.q.new_empty_strided((*self.q.shape[:3], self.v.shape[3]), self.strides())

    def _lse(self) -> Tensor:
        return self.q.new_empty(self.q.shape[:3], dtype=exact_dtype(self.q.dtype))

    def empty(self) -> Any:
        return (self._out(), self._lse()) if self.return_lse else self._out()

    def reference(self) -> Any:
        out, lse = self._out(), self._lse()
        reference.attend(self.q, self.k, self.v, self.causal, self.key_range, self.softmax(), out, lse)
        return (out, lse) if self.return_lse else out

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        operator = torch.ops.warploom.attention_with_lse if self.return_lse else torch.ops.warploom.attention
        options = self.causal, self.scale, self.window, self.softcap, self.sinks, self.key_range
        return operator, (self.q, self.k, self.v, *options)

    def launch(self, runner: Runner, addresses: list[int]) -> Any:
        numbers = self.factor(), self.softcap or 0.0
        if not self.return_lse:
            return runner(addresses, numbers, None)
        lse = self._lse()
        return runner([*addresses, lse.data_ptr()], numbers, None), lse


_ARGUMENTS = """Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, int? window=None,
    float? softcap=None, Tensor? sinks=None, Tensor? key_range=None"""
define(f"attention({_ARGUMENTS}) -> Tensor", AttentionCall)
define(f"attention_with_lse({_ARGUMENTS}) -> (Tensor, Tensor)", partial(AttentionCall, return_lse=True))
