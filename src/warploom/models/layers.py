"""Mixers and feed-forward blocks: each is a record of its weights, and binds them to operators."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from warploom.models.shard import Experts, KvHeads, Shard
from warploom.models.spec import Batch, Ffn, KvSpec, Linear, Mixer, Param, RmsNorm, Sublayer, Weights, projection
from warploom.ops.attention.rope import Rope
from warploom.ops.moe.api import moe, route
from warploom.ops.norm.api import Norm
from warploom.runtime.precision import exact_dtype

_GATE_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"


@dataclass(frozen=True)
class Attention(Mixer):
    """Grouped-query attention."""

    qkv: tuple[Linear, ...]
    output: Linear
    kv: KvHeads
    head_dim: int
    scale: float
    window: int | None
    qk_norm: tuple[RmsNorm, ...]  # of each head of the queries and of the keys, or empty

    def state_spec(self, shard: Shard) -> KvSpec:
        return KvSpec(len(self.kv.part(shard)) // self.head_dim, self.head_dim)

    def bind(self, weights: Weights, index: int, rope: Rope) -> Sublayer:
        qkv, output = projection(weights, *self.qkv), projection(weights, self.output)
        heads = [weights[layer.weight].shape[0] // self.head_dim for layer in self.qkv]
        qk_norm = (self.qk_norm[0].bind(weights), self.qk_norm[1].bind(weights)) if self.qk_norm else None

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            q, k, v = qkv(x, norm=norm).view(len(x), sum(heads), -1).split(heads, 1)
            attended = batch.attend(index, q, k, v, qk_norm=qk_norm, rope=rope, scale=self.scale, window=self.window)
            return output(attended.flatten(1), residual=residual, out=out)

        return run


@dataclass(frozen=True)
class Mlp(Ffn):
    gate: Linear
    up: Linear
    down: Linear
    activation: str

    def bind(self, weights: Weights, shard: Shard) -> Sublayer:
        gate_up = projection(weights, self.gate, self.up, activation=self.activation, gated=True)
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
