"""DeepSeek's multi-head latent attention (MLA)."""

from dataclasses import dataclass

from torch import Tensor

from warploom.models.shard import Shard
from warploom.models.spec import Linear, Mixer, RmsNorm, Site, Sublayer, Weights, projection
from warploom.models.state import Batch, KvSpec
from warploom.ops.attention.heads import linear_by_head
from warploom.ops.norm.api import Norm


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """A token's cache is one latent and one rotated key, which all the heads share, so every rank holds them whole.

    The latent is never expanded into keys and values. Instead, each head's queries go through the keys' half of
    `kv_up` backwards, and its results through the values' half, so a prompt's chunks attend as single tokens do.
    """

    q: Linear  # to the queries, or to a latent of their own
    q_norm: RmsNorm | None
    q_up: Linear | None
    kv: Linear
    kv_norm: RmsNorm
    kv_up: Linear
    output: Linear
    rank: int  # of the latent
    plain_dim: int  # of a query's columns, those that do not rotate
    rotary_dim: int
    value_dim: int
    scale: float

    def state_spec(self, shard: Shard) -> KvSpec:
        return KvSpec(1, self.rotary_dim, self.rank)

    def bind(self, weights: Weights, site: Site) -> Sublayer:
        down, output = projection(weights, self.q, self.kv), projection(weights, self.output)
        q_up = self.q_up and self.q_norm and projection(weights, self.q_up, norm=self.q_norm.bind(weights))
        widths = weights[self.q.weight].shape[0], self.rank, self.rotary_dim
        by_head = weights[self.kv_up.weight].unflatten(0, (-1, self.plain_dim + self.value_dim))
        to_keys, to_values = by_head.split((self.plain_dim, self.value_dim), 1)
        options = {"v_norm": self.kv_norm.bind(weights), "rope": site.rope, "scale": self.scale}

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            q, latent, k = down(x, norm=norm).split(widths, 1)
            heads = (q_up(q) if q_up else q).unflatten(1, (len(by_head), -1))
            plain, rotary = heads.split((self.plain_dim, self.rotary_dim), 2)
            qv = linear_by_head(plain, to_keys.mT, by_token=False)
            attended = batch.attend(site.index, rotary, k[:, None], latent[:, None], qv=qv, **options)
            return output(linear_by_head(attended, to_values, by_token=True).flatten(1), residual=residual, out=out)

        return run
