"""What only Gemma 4's layers have: experts beside the MLP, an input of their own, a scale, and shared KV."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from warploom.models.layers import Attention
from warploom.models.moe import Moe
from warploom.models.spec import (
    Embed,
    LayerSpec,
    Linear,
    ModelSpec,
    Node,
    Param,
    Residual,
    RmsNorm,
    Site,
    Weights,
    projection,
)
from warploom.models.state import Batch
from warploom.ops.moe.api import moe, route
from warploom.ops.norm.api import Norm, add_norm
from warploom.runtime.precision import exact_dtype

_GAIN, _EXPERT_SCALES, _SCALE = "router.scale", "router.per_expert_scale", "layer_scalar"


@dataclass(frozen=True, kw_only=True)
class Mixture(Moe):
    """Its router has a norm of its own, and scales the experts' weights."""

    norms: tuple[RmsNorm, ...]  # before the experts, after the MLP, and after the experts

    def contents(self) -> Iterator[Param]:
        yield from super().contents()
        yield from (Param(_GAIN, (self.router.inputs,)), Param(_EXPERT_SCALES, (self.experts.size,)))

    def beside(self, mlp: Residual, weights: Weights, site: Site) -> Residual:
        """The two as one sublayer, in which each has its own norms and is summed over the ranks."""
        before, after_mlp, after = (norm.bind(weights) for norm in self.norms)
        gate_up, down, scales = weights["experts.gate_up_proj"], weights["experts.down_proj"], weights[_EXPERT_SCALES]
        router = projection(weights, self.router, norm=Norm.rms(weights[_GAIN], before.eps))
        own, count = self.experts.part(site.shard), self.experts.size
        local_ids = torch.tensor([own.index(n) if n in own else -1 for n in range(count)], device=scales.device)

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            ids, shares = route(router(x, out_dtype=exact_dtype(x.dtype)), self.router.top_k)
            mixed = moe(before(x), gate_up, down, local_ids[ids], shares * scales[ids], activation=self.gate.activation)
            total = after_mlp(site.reduce(mlp.sublayer(x, batch, mlp.norm, None, out)))
            return add_norm(total, site.reduce(mixed), after)

        return Residual(None, run, mlp.post_norm, whole=True)


def _times(h: Tensor, factor: Tensor) -> Tensor:
    return h * factor


@dataclass(frozen=True)
class LayerInput(Node):
    """A third sublayer, in which the hidden state gates the layer's input. Every rank computes all of it."""

    gate: Linear
    output: Linear
    post_norm: RmsNorm
    activation: str

    def bind(self, weights: Weights, take: Callable[[], Tensor]) -> Residual:
        gate = projection(weights, self.gate, activation=self.activation, epilogue=_times)
        output = projection(weights, self.output)

        def run(x: Tensor, batch: Batch, norm: Norm | None, residual: Tensor | None, out: Tensor) -> Tensor:
            return output(gate(x, operands=(take(),)), out=out)

        return Residual(None, run, self.post_norm.bind(weights), whole=True)


@dataclass(frozen=True, kw_only=True)
class Gemma4Layer(LayerSpec):
    mixture: Mixture | None = None
    input: LayerInput | None = None

    def contents(self) -> Iterator[Param]:
        yield from super().contents()
        yield Param(_SCALE, (1,), fp32=True)

    def bind(self, weights: Weights, site: Site) -> list[Residual]:
        steps = super().bind(weights, site)
        if self.mixture:
            steps[-1] = self.mixture.beside(steps[-1], weights, site)
        if self.input:
            steps.append(self.input.bind(weights, site.inputs.pop))
        steps[-1] = steps[-1]._replace(scale=weights[_SCALE])
        return steps


@dataclass(frozen=True)
class LayerInputs(Node):
    """Every layer's, from a second embedding and from a projection of the first."""

    table: Param
    projection: Linear
    norm: RmsNorm

    def contents(self) -> Iterator[Param]:
        yield self.table
        yield from super().contents()

    def bind(self, weights: Weights) -> Callable[[Tensor, Tensor], Tensor]:
        """From the tokens and their embeddings to [tokens, layers, width]."""
        table, project, norm = weights[self.table.name], projection(weights, self.projection), self.norm.bind(weights)
        width, scale = weights[f"{self.norm.name}.weight"].numel(), torch.tensor([0.5**0.5], device=table.device)

        def run(tokens: Tensor, embedded: Tensor) -> Tensor:
            inputs = table.index_select(0, tokens).mul_(width**0.5).view(len(tokens), -1, width)
            return add_norm(inputs, project(embedded).view_as(inputs), norm, scale)

        return run


@dataclass(frozen=True, kw_only=True)
class Gemma4Model(ModelSpec):
    """A layer that shares reads the keys and values of the last one with its window that has its own."""

    inputs: LayerInputs | None = None

    def bind(self, weights: Weights, sites: Sequence[Site]) -> tuple[Embed, list[Residual]]:
        mixers, waiting = [cast(Attention, layer.mixer) for layer in self.layers], list[Tensor]()
        owners = {mixer.window: index for index, mixer in enumerate(mixers) if not mixer.shares}
        sites = [
            site._replace(index=owners[mixer.window] if mixer.shares else site.index, inputs=waiting)
            for mixer, site in zip(mixers, sites, strict=True)
        ]
        embed, steps = super().bind(weights, sites)
        if not self.inputs:
            return embed, steps
        make = self.inputs.bind(self.inputs.own(weights))

        def run(tokens: Tensor, out: Tensor) -> Tensor:
            waiting[:] = make(tokens, embed(tokens, out)).unbind(1)[: len(sites)][::-1]  # each layer pops its own
            return out

        return run, steps
