"""Grouped-query attention."""

from dataclasses import dataclass

from torch import Tensor

from warploom.models.shard import KvHeads, Shard
from warploom.models.spec import Batch, KvSpec, Linear, Mixer, RmsNorm, Sublayer, Weights, projection
from warploom.ops.attention.rope import Rope
from warploom.ops.norm.api import Norm


@dataclass(frozen=True)
class Attention(Mixer):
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
