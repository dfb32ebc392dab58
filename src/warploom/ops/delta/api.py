"""`wl.gated_delta_net`: all of a Gated DeltaNet layer between its two projections."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.delta import reference
from warploom.ops.delta.plan import HEAD_SIZES, LARGEST_GROUP, SIDE, WIDTHS, plan_delta
from warploom.ops.dispatch import dispatch
from warploom.ops.fields import Mutable, Runtime
from warploom.ops.op import op
from warploom.runtime.checks import FLOATS, INDICES, check_axes, check_eps, check_extent, check_shape, check_tensor
from warploom.runtime.launch import signature
from warploom.runtime.layout import VECTOR_BYTES, Layout
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target


def gated_delta_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    a: Tensor,
    b: Tensor,
    conv_state: Tensor,
    state: Tensor,
    slots: Tensor,
    *,
    conv_weights: Sequence[Tensor],
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float = 1e-6,
    sources: Tensor | None = None,
    query_starts: Tensor | None = None,
) -> Tensor:
    """Gated DeltaNet, as in Qwen3-Next and Qwen3.5. The result is [tokens, value_heads, value_dim]. For each token:

        q, k, v = silu(causal_conv(q, k, v));  q, k = l2_norm(q) / sqrt(key_dim), l2_norm(k)
        state = state * exp(-exp(a_log) * softplus(a + dt_bias))
        state = state + sigmoid(b) * outer(v - state @ k, k)
        result = rms_norm(state @ q, norm_weight, eps) * silu(gate)

    q, k: [tokens, key_heads, key_dim]. Each key head serves a group of neighbouring value heads.
    v, gate: [tokens, value_heads, value_dim].
    a, b: [tokens, value_heads]. In these four, the value heads may instead be two axes, [key_heads, group].
    conv_state: [slots, width - 1, channels], the last inputs of q, k and v, end to end.
    state: [slots, value_heads, value_dim, key_dim], in fp32, or fp64 if q is.
    slots: integers [sequences], where each sequence's two states are written. A negative one is padding, which gives
        zeros. No sequence may write a slot that another reads or writes.
    conv_weights: three of [channels, width], for q, k and v, with the oldest token's tap first.
    a_log, dt_bias: [value_heads], of q's dtype or fp32.
    norm_weight: [value_dim], of q's dtype or fp32.
    sources: integers [sequences], where the states are read from, if not from `slots`. A negative one gives zeros.
    query_starts: integers [sequences + 1], where each sequence's tokens start in q. Without it each has one.

    A slot, source or start past its end raises IndexError on a CPU, and gives NaN on a GPU.
    """
    if not isinstance(conv_weights, (tuple, list)) or len(conv_weights) != 3:
        raise TypeError("conv_weights must be three tensors, for q, k and v")
    if type(eps) is not float or not eps >= 0:
        check_eps("eps", eps)
    sources = slots if sources is None else sources
    rest = a_log, dt_bias, norm_weight, tuple(conv_weights), eps
    return dispatch(DeltaCall(q, k, v, gate, a, b, conv_state, state, slots, sources, query_starts, *rest))


def _aligned(tensor: Tensor, dense_axes: int) -> bool:
    """Whether its last axes make contiguous blocks that start at whole vectors."""
    dense = tensor[(slice(1),) * (tensor.dim() - dense_axes)].is_contiguous()
    return dense and Layout.of(tensor.flatten(-dense_axes), 0).rows_aligned(VECTOR_BYTES)


@op("gated_delta_net")
class DeltaCall(Call):
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor
    a: Tensor
    b: Tensor
    conv_state: Mutable[Tensor]
    state: Mutable[Tensor]
    slots: Tensor
    sources: Tensor
    query_starts: Tensor | None
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_weights: tuple[Tensor, ...]
    eps: Runtime[float]

    def check(self) -> None:
        q, state = self.q, self.state
        check_tensor("q", q, FLOATS)
        check_axes("q", q, "tokens", "key_heads", "key_dim")
        check_tensor("state", state, (exact_dtype(q.dtype),), q.device, "q")
        check_axes("state", state, "slots", "value_heads", "value_dim", "key_dim")
        (tokens, key_heads, key_dim), (capacity, value_heads, value_dim, _) = q.shape, state.shape
        check_shape("state", state, (capacity, value_heads, value_dim, key_dim), "with q's key_dim")
        if 0 in q.shape[1:] or value_heads % key_heads:
            raise ValueError(f"q has shape {list(q.shape)}, but needs heads that divide state's {value_heads}")
        for name in ("k", "v", "gate", "a", "b", "conv_state"):
            check_tensor(name, getattr(self, name), (q.dtype,), q.device, "q")
        check_shape("k", self.k, q.shape, "that of q")
        heads = (key_heads, value_heads // key_heads) if self.v.dim() == 4 else (value_heads,)
        for name, last in (("v", (value_dim,)), ("gate", (value_dim,)), ("a", ()), ("b", ())):
            check_shape(name, getattr(self, name), (tokens, *heads, *last), "q's tokens, and state's heads")
        for name, size in (("a_log", value_heads), ("dt_bias", value_heads), ("norm_weight", value_dim)):
            check_tensor(name, getattr(self, name), (q.dtype, torch.float32), q.device, "q")
            check_shape(name, getattr(self, name), (size,), "from state's shape")
        channels = key_heads * key_dim, key_heads * key_dim, value_heads * value_dim
        check_axes("conv_state", self.conv_state, "slots", "width - 1", "channels")
        history = self.conv_state.shape[1]
        check_shape("conv_state", self.conv_state, (capacity, history, sum(channels)), "state's slots, and q, k and v")
        for index, weight in enumerate(self.conv_weights):
            name = f"conv_weights[{index}]"
            check_tensor(name, weight, (q.dtype,), q.device, "q")
            check_shape(name, weight, (channels[index], history + 1), "its channels, and conv_state's width")
        self._check_indices()

    def _check_indices(self) -> None:
        q, slots = self.q, self.slots
        check_tensor("slots", slots, INDICES, q.device, "q")
        check_axes("slots", slots, "sequences")
        check_tensor("sources", self.sources, INDICES, q.device, "q")
        check_shape("sources", self.sources, slots.shape, "that of slots")
        if self.query_starts is None:
            check_shape("slots", slots, q.shape[:1], "without query_starts, one for each token of q")
        else:
            check_tensor("query_starts", self.query_starts, INDICES, q.device, "q")
            check_shape("query_starts", self.query_starts, (slots.shape[0] + 1,), "one more than slots")

    def check_limits(self) -> None:
        slices = self.state.shape[1:3].numel() // SIDE
        check_extent("q", len(self.q) * slices, f"tokens times runs of {SIDE} values")
        check_extent("slots", len(self.slots), "sequences")
        check_extent("state", len(self.state), "slots")

    def fallback_reason(self) -> str | None:
        (_, heads, value_dim, key_dim), width = self.state.shape, self.conv_state.shape[1] + 1
        if key_dim not in HEAD_SIZES or value_dim not in HEAD_SIZES:
            return f"key_dim is {key_dim} and value_dim {value_dim}, and the kernels take {HEAD_SIZES}"
        if width not in WIDTHS:
            return f"the convolution's width is {width}, and the kernels take {WIDTHS}"
        if (group := heads // self.q.shape[1]) > LARGEST_GROUP:
            return f"a key head has {group} value heads, and the kernels take up to {LARGEST_GROUP}"
        readable = signature((self.conv_state, self.state), [])  # if not, that is the reason
        if readable and not (_aligned(self.conv_state, 2) and _aligned(self.state, 3)):
            return f"a slot of conv_state or state is not contiguous, or not aligned to {VECTOR_BYTES} bytes"
        return None

    def repacked(self) -> Self:
        given = self.q, self.k, self.v, self.gate, *self.conv_weights
        ready = [_aligned(x, 1 if x.dim() > 2 else 2) for x in given]
        if all(ready) or self.fallback_reason():
            return self
        copies = (
            x if fit else x.clone(memory_format=torch.contiguous_format) for x, fit in zip(given, ready, strict=True)
        )
        q, k, v, gate, *weights = copies
        return replace(self, q=q, k=k, v=v, gate=gate, conv_weights=tuple(weights))

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.q.shape[0], *self.state.shape[1:3]), self.q.dtype

    def reference(self) -> Tensor:
        return reference.gated_delta_net(self, self.empty())

    def plan(self, target: Target) -> Plan:
        return plan_delta(self.layouts(), self.result_layout(), target)
