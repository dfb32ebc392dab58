"""Mixers and feed-forward blocks: each is a record of its weights, and binds them to operators."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import torch
from torch import Tensor

from warploom.models.shard import Experts, KvHeads, QueryHeads, Shard
from warploom.models.spec import Batch, Ffn, KvSpec, Linear, Mixer, Param, RmsNorm, Site, Sublayer, Weights, projection
from warploom.models.weights import blocks
from warploom.ops.moe.api import moe, route
from warploom.ops.norm.api import Norm
from warploom.runtime.precision import exact_dtype

_GATE_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"

Project = Callable[[Tensor, Norm | None], Sequence[Any]]  # from (x, norm) to q, k and v, each [tokens, heads, dim]


@dataclass(frozen=True)
class Attention(Mixer):
    """Grouped-query attention."""

    qkv: tuple[Linear, ...]  # three, or one that is fused
    output: Linear
    kv: KvHeads
    head_dim: int
    scale: float
    window: int | None
    qk_norm: tuple[RmsNorm, ...]  # of each head of the queries and of the keys, or empty
    _: KW_ONLY
    softcap: float | None = None
    sinks: bool = False

    def contents(self) -> Iterator[Param]:
        yield from super().contents()
        if self.sinks:
            heads = cast(QueryHeads, self.output.inputs).heads
            yield Param("sinks", (QueryHeads(heads, heads, self.kv),))

    def state_spec(self, shard: Shard) -> KvSpec:
        return KvSpec(len(self.kv.part(shard)) // self.head_dim, self.head_dim)

    def project(self, weights: Weights, site: Site) -> Project:
        qkv = projection(weights, *self.qkv)
        heads = [block.shape[0] // self.head_dim for block in blocks(*(weights[layer.weight] for layer in self.qkv))]
        return lambda x, norm: qkv(x, norm=norm).view(len(x), sum(heads), -1).split(heads, 1)

    def options(self, weights: Weights, site: Site) -> dict[str, Any]:
        """For `wl.paged_attention`."""
        qk_norm = tuple(norm.bind(weights) for norm in self.qk_norm) or None
        scoring = {"scale": self.scale, "window": self.window, "softcap": self.softcap, "sinks": weights.get("sinks")}
        return {"qk_norm": qk_norm, "rope": site.rope, **scoring}

    def bind(self, weights: Weights, site: Site) -> Sublayer:
        project, options = self.project(weights, site), self.options(weights, site)
        output = projection(weights, self.output)

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            q, k, v = project(x, norm)
            return output(batch.attend(site.index, q, k, v, **options).flatten(1), residual=residual, out=out)

        return run


@dataclass(frozen=True)
class Mlp(Ffn):
    gate_up: tuple[Linear, ...]  # two, or one that is fused
    down: Linear
    activation: str

    def bind(self, weights: Weights, shard: Shard) -> Sublayer:
        gate_up = projection(weights, *self.gate_up, activation=self.activation, gated=True)
        down = projection(weights, self.down)
        return lambda x, batch, norm, residual, out: down(gate_up(x, norm=norm), residual=residual, out=out)


@dataclass(frozen=True)
class Router(Linear):
    top_k: int
    renormalize: bool


@dataclass(frozen=True)
class Moe(Ffn):
    """A shard has the whole router and some of the experts, and adds nothing for the others."""

    router: Router
    experts: Experts
    width: int  # of one expert
    activation: str

    def contents(self) -> Iterator[Param]:
        hidden, use = self.router.inputs, self.router.top_k / self.experts.size
        yield from self.router.params()
        yield Param(_GATE_UP, (self.experts, 2 * self.width, hidden), expert_parts=("gate_proj", "up_proj"), use=use)
        yield Param(_DOWN, (self.experts, hidden, self.width), expert_parts=("down_proj",), use=use)

    def bind(self, weights: Weights, shard: Shard) -> Sublayer:
        router, gate_up, down = projection(weights, self.router), weights[_GATE_UP], weights[_DOWN]
        own, count, local_ids = self.experts.part(shard), self.experts.size, None
        if shard.ranks > 1:
            ids = [expert - own.start if expert in own else -1 for expert in range(count)]
            local_ids = torch.tensor(ids, dtype=torch.int32, device=down.device)

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            x = norm(x) if norm else x
            logits = router(x, out=x.new_empty(len(x), count, dtype=exact_dtype(x.dtype)))
            ids, shares = route(logits, self.router.top_k, renormalize=bool(self.router.renormalize))
            ids = ids if local_ids is None else local_ids.index_select(0, ids.flatten()).view_as(ids)
            mixed = moe(x, gate_up, down, ids, shares, activation=self.activation)
            return out.copy_(mixed) if residual is None else torch.add(mixed, residual, out=out)

        return run
