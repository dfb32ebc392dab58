"""The two mixers of Qwen3-Next and Qwen3.5: Gated DeltaNet, and attention with an output gate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warploom.models.layers import Attention
from warploom.models.shard import Fused, KvHeads, Shard
from warploom.models.spec import Linear, Mixer, Param, RmsNorm, Site, Sublayer, Weights, projection
from warploom.models.state import Batch, RecurrentSpec
from warploom.ops.delta.api import gated_delta_net
from warploom.ops.norm.api import Norm
from warploom.runtime.layout import row_pitch


class KeyHeads(KvHeads):
    """An axis on which each key head has an equal run, for itself or for its value heads. No two ranks share one."""

    def part(self, shard: Shard) -> range:
        shard.check_divides("linear_num_key_heads", self.heads)
        return super().part(shard)


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    inputs: tuple[Linear, ...]  # whose rows are q, k, v, the gate, b and a
    norm: RmsNorm
    output: Linear
    channels: Fused  # of q, k and v
    value_heads: KeyHeads
    key_dim: int
    value_dim: int
    width: int  # of the convolution

    def contents(self) -> Iterator[Param]:
        yield from (param._replace(fp32=len(param.axes) == 1) for param in super().contents())
        yield Param("conv1d.weight", (self.channels, 1, self.width), dense=True)
        yield from (Param(name, (self.value_heads,), fp32=True) for name in ("A_log", "dt_bias"))

    def state_spec(self, shard: Shard) -> RecurrentSpec:
        history = self.width - 1, sum(map(len, self.channels.parts(shard)))
        state = len(self.value_heads.part(shard)), self.value_dim, self.key_dim
        return RecurrentSpec(((history, None), (state, torch.float32)))

    def split(self, projected: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Into its six parts, each [tokens, key heads, one of the sizes]."""
        heads = projected.shape[1] // sum(sizes)
        return [part.unflatten(1, (heads, -1)) for part in projected.split([heads * size for size in sizes], 1)]

    def bind(self, weights: Weights, site: Site) -> Sublayer:
        project, output = projection(weights, *self.inputs), projection(weights, self.output)
        group = self.value_heads.size // self.value_heads.heads
        sizes = self.key_dim, self.key_dim, group * self.value_dim, group * self.value_dim, group, group
        columns = sum(sizes) * len(self.value_heads.part(site.shard)) // group
        parameters: dict[str, Any] = {
            "conv_weights": [block[:, 0] for block in weights["conv1d.weight"]],
            "a_log": weights["A_log"],
            "dt_bias": weights["dt_bias"],
            "norm_weight": weights["norm.weight"],
            "eps": float(self.norm.eps),
        }

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            projected = project(x, norm=norm, out=x.new_empty(len(x), row_pitch(columns, x.dtype))[:, :columns])
            q, k, v, gate, b, a = self.split(projected, sizes)
            v, gate = v.unflatten(2, (group, -1)), gate.unflatten(2, (group, -1))
            (history, state), slots, sources, starts = batch.recurrent(site.index)
            mixed = gated_delta_net(
                q, k, v, gate, a, b, history, state, slots, sources=sources, query_starts=starts, **parameters
            )
            return output(mixed.flatten(1), residual=residual, out=out)

        return run


class GroupedDeltaNet(GatedDeltaNet):
    """Qwen3-Next keeps each key head's rows together: q, k, v and the gate in one matrix, and b and a in another."""

    def split(self, projected: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        wide, narrow = sizes[:4], sizes[4:]
        first, second = super().split(projected, (sum(wide), sum(narrow)))
        return *first.split(wide, 2), *second.split(narrow, 2)


class GatedAttention(Attention):
    """After each head of its queries comes a gate, whose sigmoid multiplies that head's result."""

    def bind(self, weights: Weights, site: Site) -> Sublayer:
        project, options = self.project(weights, site), self.options(weights, site)
        output = projection(weights, self.output)

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            q, k, v = project(x, norm)
            attended = batch.attend(site.index, q[:, ::2], k, v, **options).mul_(q[:, 1::2].sigmoid())
            return output(attended.flatten(1), residual=residual, out=out)

        return run
