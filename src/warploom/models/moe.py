"""A mixture of experts, as the feed-forward block of a layer."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warploom.models.layers import Mlp
from warploom.models.shard import Experts, Shard
from warploom.models.spec import Ffn, Linear, Param, Sublayer, Weights, projection
from warploom.models.state import Batch
from warploom.ops.dispatch import dispatch
from warploom.ops.linear.api import linear
from warploom.ops.moe.api import RoutedCall
from warploom.ops.moe.gate import Gate
from warploom.ops.moe.kernels import can_project
from warploom.ops.moe.routing import Routing
from warploom.ops.norm.api import Norm
from warploom.runtime.layout import Layout
from warploom.runtime.precision import exact_dtype

_GATE_UP, _DOWN, _SELECTION_BIAS = "experts.gate_up_proj", "experts.down_proj", "e_score_correction_bias"


@dataclass(frozen=True)
class Router(Linear):
    """With the options of `wl.route`."""

    top_k: int
    renormalize: bool
    _: KW_ONLY
    score: str = "softmax"
    selection_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1
    scale: float = 1.0
    fp32: bool = False  # as Transformers keeps some routers

    def contents(self) -> Iterator[Param]:
        yield from (param._replace(fp32=self.fp32) for param in super().contents())
        if self.selection_bias:
            yield Param(_SELECTION_BIAS, (self.outputs,), fp32=True)

    def bind(self, weights: Weights, beside: Linear | None, alone: bool) -> Callable[[Tensor, Norm | None], Any]:
        """From (x, norm) to the fields of a `RoutedCall` that give its logits, and those of the layer beside it.

        alone: no other GEMM would hide this one's latency, so the call computes the logits for itself where it can.
        """
        weight, bias = weights[self.weight], self.own(weights).get("bias")
        project, count = projection(weights, self, *filter(None, [beside])), weight.shape[0]
        offered = alone and isinstance(weight, Tensor) and self.factor is None

        def run(x: Tensor, norm: Norm | None) -> dict[str, Tensor | None]:
            if offered and norm and can_project(Layout.of(x, 0), Layout.of(weight, 0), self.top_k):
                return {"logits": None, "shared_logits": None, "router": weight, "router_bias": bias}
            if self.fp32 and weight.dtype != x.dtype:  # at every step, since a module's weights are read live
                logits = linear(x, weight.to(x.dtype), bias, norm=norm, out_dtype=exact_dtype(x.dtype))
            else:
                logits = project(x, norm=norm, out_dtype=exact_dtype(x.dtype))
            return {"logits": logits[:, :count], "shared_logits": logits[:, count:] if beside else None}

        return run

    def routing(self, weights: Weights) -> Routing:
        bias, groups = self.own(weights).get(_SELECTION_BIAS), (self.groups, self.top_groups, self.group_top)
        return Routing(self.top_k, bool(self.renormalize), self.score, bias, *groups, float(self.scale))


@dataclass(frozen=True)
class Moe(Ffn):
    """A shard has the whole router and some of the experts, and adds nothing for the others."""

    router: Router
    experts: Experts
    width: int  # of one expert
    gate: Gate
    _: KW_ONLY
    biased: bool = False
    transposed: bool = False
    shared: Mlp | None = None  # an expert that every token meets
    shared_gate: Linear | None = None  # whose sigmoid is that one's weight

    def contents(self) -> Iterator[Param]:
        hidden, use = self.router.inputs, self.router.top_k / self.experts.size
        yield from super().contents()
        for name, rows, columns, parts in (
            (_GATE_UP, 2 * self.width, hidden, ("gate_proj", "up_proj")),
            (_DOWN, hidden, self.width, ("down_proj",)),
        ):
            apart = () if self.gate.interleaved else parts
            yield Param(name, (self.experts, rows, columns), expert_parts=apart, use=use, transposed=self.transposed)
            if self.biased:
                yield Param(f"{name}_bias", (self.experts, rows), use=use, dense=True)

    def bind(self, weights: Weights, shard: Shard) -> Sublayer:
        router = self.router.bind(weights, self.shared_gate, alone=not self.shared)
        experts = weights[_GATE_UP], weights[_DOWN], weights.get(f"{_GATE_UP}_bias"), weights.get(f"{_DOWN}_bias")
        shared = self.shared.bind(self.shared.own(weights), shard) if self.shared else None
        call = partial(RoutedCall, routing=self.router.routing(weights), first=self.experts.part(shard).start)

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            logits = router(x, norm)
            extra = shared(x, batch, norm, None, torch.empty_like(x)) if shared else None
            return dispatch(call(x, out, self.gate, *experts, residual, extra, norm=norm, **logits))

        return run
