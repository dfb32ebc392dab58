"""Mixers and feed-forward blocks: each is a record of its weights, and binds them to operators."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

from torch import Tensor

from warploom.models.shard import KvHeads, QueryHeads, Shard
from warploom.models.spec import Ffn, Linear, Mixer, Param, RmsNorm, Site, Sublayer, Weights, projection
from warploom.models.state import Batch, KvSpec
from warploom.models.weights import blocks
from warploom.ops.norm.api import Norm

Project = Callable[[Tensor, Norm | None], Sequence[Any]]  # from (x, norm) to q, k and v, each [tokens, heads, dim]


@dataclass(frozen=True)
class Attention(Mixer):
    """Grouped-query attention."""

    qkv: tuple[Linear, ...]  # of q, k and v, which may be fused; of q and k, which is v too; or of q alone
    output: Linear
    kv: KvHeads
    head_dim: int
    scale: float
    window: int | None
    qk_norm: tuple[RmsNorm, ...]  # of each head of the queries and of the keys, or empty
    _: KW_ONLY
    softcap: float | None = None
    sinks: bool = False
    v_norm: RmsNorm | None = None
    shares: bool = False  # it has only queries, and its site is that of the layer whose keys and values it reads

    def contents(self) -> Iterator[Param]:
        yield from super().contents()
        if self.sinks:
            heads = cast(QueryHeads, self.output.inputs).heads
            yield Param("sinks", (QueryHeads(heads, heads, self.kv),))

    def state_spec(self, shard: Shard) -> KvSpec:
        heads = 0 if self.shares else len(self.kv.part(shard)) // self.head_dim
        return KvSpec(heads, self.head_dim, self.head_dim, self.window)

    def project(self, weights: Weights, site: Site) -> Project:
        qkv = projection(weights, *self.qkv)
        heads = [block.shape[0] // self.head_dim for block in blocks(*(weights[layer.weight] for layer in self.qkv))]

        def run(x: Tensor, norm: Norm | None) -> Sequence[Tensor | None]:
            q, *kv = qkv(x, norm=norm).view(len(x), sum(heads), -1).split(heads, 1)
            return (q, kv[0], kv[-1]) if kv else (q, None, None)

        return run

    def options(self, weights: Weights, site: Site) -> dict[str, Any]:
        """For `wl.paged_attention`."""
        qk_norm = (self.qk_norm[0].bind(weights), self.qk_norm[-1].bind(weights)) if self.qk_norm else None
        v_norm = self.v_norm and self.v_norm.bind(weights)
        scoring = {"scale": self.scale, "window": self.window, "softcap": self.softcap, "sinks": weights.get("sinks")}
        return {"qk_norm": qk_norm, "v_norm": v_norm, "rope": site.rope, **scoring}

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
