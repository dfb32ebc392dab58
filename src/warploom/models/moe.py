"""A mixture of experts, as the feed-forward block of a layer."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from warploom.models.layers import Mlp
from warploom.models.shard import Experts, Shard
from warploom.models.spec import Ffn, Linear, Param, Sublayer, Weights, projection
from warploom.models.state import Batch
from warploom.ops.dispatch import dispatch
from warploom.ops.linear.api import linear
from warploom.ops.moe.api import RouteCall, moe
from warploom.ops.moe.routing import Routing
from warploom.ops.norm.api import Norm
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

    def routing(self, weights: Weights) -> Routing:
        bias, groups = self.own(weights).get(_SELECTION_BIAS), (self.groups, self.top_groups, self.group_top)
        return Routing(self.top_k, bool(self.renormalize), self.score, bias, *groups, float(self.scale))


@dataclass(frozen=True)
class Moe(Ffn):
    """A shard has the whole router and some of the experts, and adds nothing for the others."""

    router: Router
    experts: Experts
    width: int  # of one expert
    activation: str
    _: KW_ONLY
    shared: Mlp | None = None  # an expert that every token meets
    shared_gate: Linear | None = None  # whose sigmoid is that one's weight

    def contents(self) -> Iterator[Param]:
        hidden, use = self.router.inputs, self.router.top_k / self.experts.size
        yield from super().contents()
        yield Param(_GATE_UP, (self.experts, 2 * self.width, hidden), expert_parts=("gate_proj", "up_proj"), use=use)
        yield Param(_DOWN, (self.experts, hidden, self.width), expert_parts=("down_proj",), use=use)

    def bind(self, weights: Weights, shard: Shard) -> Sublayer:
        routing, gate_up, down = self.router.routing(weights), weights[_GATE_UP], weights[_DOWN]
        router, bias = weights[self.router.weight], self.router.own(weights).get("bias")
        shared = self.shared and self.shared.bind(self.shared.own(weights), shard)
        shared_gate = self.shared_gate and projection(weights, self.shared_gate)
        own, count, local_ids = self.experts.part(shard), self.experts.size, None
        if shard.ranks > 1:
            ids = [expert - own.start if expert in own else -1 for expert in range(count)]
            local_ids = torch.tensor(ids, dtype=torch.int32, device=down.device)

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            x = norm(x) if norm else x
            weight = router.to(x.dtype) if isinstance(router, Tensor) else router
            logits = linear(x, weight, bias, out=x.new_empty(len(x), count, dtype=exact_dtype(x.dtype)))
            ids, shares = dispatch(RouteCall(logits, routing))
            ids = ids if local_ids is None else local_ids.index_select(0, ids.flatten()).view_as(ids)
            mixed = moe(x, gate_up, down, ids, shares, activation=self.activation)
            if shared:
                extra = shared(x, batch, None, None, torch.empty_like(x))
                mixed = mixed + (extra * shared_gate(x).sigmoid() if shared_gate else extra)
            return out.copy_(mixed) if residual is None else torch.add(mixed, residual, out=out)

        return run
