"""A model as data: a tree of frozen records, named as its weights are in a checkpoint. It holds no tensor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.models.shard import Shard, Split
from warploom.models.siblings import together
from warploom.models.state import Batch, StateSpec
from warploom.models.weights import blocks
from warploom.ops.attention.rope import Rope
from warploom.ops.norm.api import Norm

Weights = Mapping[str, Any]  # tensors by name, of which the matrices may be packed, and fused ones are tuples


def unsupported(what: str, supported: Any = ()) -> ValueError:
    return ValueError(
        f"wl.Engine does not implement {what}" + (f"; it has {', '.join(supported)}" if supported else "")
    )


class Param(NamedTuple):
    name: str
    axes: tuple[int | Split, ...]
    first_rank_only: bool = False  # a bias that an all-reduce would otherwise add once for each rank
    expert_parts: tuple[str, ...] = ()  # in a checkpoint that stores each expert apart: the layers that make its rows
    use: float = 1.0  # the fraction of it that one token reads
    dense: bool = False  # never quantised, though ranks divide it
    fp32: bool = False  # it may be, whatever the model's dtype
    transposed: bool = False  # as a source holds it, unless it is quantised

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size if isinstance(axis, Split) else axis for axis in self.axes)

    @property
    def is_table(self) -> bool:
        """Such as the embedding, of which a token reads only a row."""
        return not self.use

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape

    @property
    def quantizable(self) -> bool:
        """The large matrices, which are those that ranks divide: not the embedding or a router."""
        return len(self.axes) > 1 and self.axes != self.shape and not self.dense


@dataclass(frozen=True)
class Node:
    name: str = field(compare=False)  # within its parent. Layers that differ in nothing else are equal.

    def contents(self) -> Iterator[Param]:
        """By default, the weights of the nodes in its fields."""
        for value in vars(self).values():
            for child in value if isinstance(value, tuple) else (value,):
                yield from child.params() if isinstance(child, Node) else ()

    def params(self) -> Iterator[Param]:
        return (param._replace(name=f"{self.name}.{param.name}".lstrip(".")) for param in self.contents())

    def own(self, weights: Weights) -> Weights:
        """Of its parent's weights."""
        prefix = self.name + "."
        return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Linear(Node):
    """Column-parallel if its outputs are split, and row-parallel if its inputs are."""

    outputs: int | Split
    inputs: int | Split
    _: KW_ONLY
    bias: bool = False
    factor: float | None = None  # of its result
    dense: bool = False

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    def contents(self) -> Iterator[Param]:
        yield Param("weight", (self.outputs, self.inputs), dense=self.dense)
        if self.bias:
            yield Param("bias", (self.outputs,), first_rank_only=isinstance(self.inputs, Split))


def projection(weights: Weights, *layers: Linear, **options: Any) -> Callable[..., Tensor]:
    """`wl.linear` for layers that read the same input, as one launch."""
    matrices = blocks(*(weights[layer.weight] for layer in layers))
    biases = blocks(*(weights.get(f"{layer.name}.bias") for layer in layers))
    return together(matrices, biases, scale=layers[0].factor, **options)


@dataclass(frozen=True)
class RmsNorm(Node):
    width: int | Split | None  # of its weight, if it has one
    eps: float
    offset: float = 0.0  # added to the weight

    def contents(self) -> Iterator[Param]:
        if self.width is not None:
            yield Param("weight", (self.width,))

    def bind(self, weights: Weights) -> Norm:
        return Norm.rms(weights.get(f"{self.name}.weight"), float(self.eps), offset=self.offset)


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...] = field(repr=False)  # whose last bits may depend on the host
    scale: float
    interleaved: bool = False
    layer_type: str | None = None  # where each has a RoPE of its own
    long: tuple[int, tuple[float, ...]] | None = field(default=None, repr=False)  # LongRoPE's, and above what context
    query_scale: tuple[float, int] | None = None  # Llama 4's: its beta, and the positions in each of its steps

    def tables(self, positions: int, device: torch.device, context: int = 0) -> Rope:
        """Not by a matmul, as in Transformers, which would round the positions under PyTorch's precision settings."""
        frequencies = self.long[1] if self.long and context > self.long[0] else self.frequencies
        exact: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
        angles = torch.arange(positions, **exact)[:, None] * torch.tensor(frequencies, **exact)
        cos, sin = ((table * self.scale).to(device) for table in (angles.cos(), angles.sin()))
        query_scale = None
        if self.query_scale:
            beta, length = self.query_scale
            query_scale = (1 + beta * (torch.arange(positions, **exact) // length).log1p()).to(device)
        return Rope(cos, sin, interleaved=self.interleaved, query_scale=query_scale)


# (x, batch, norm, residual, out): returns `out`, which gets f(norm(x)) + residual. norm and residual may be None.
Sublayer = Callable[[Tensor, Batch, Norm | None, Tensor | None, Tensor], Tensor]


Reduce = Callable[[Tensor], Tensor]  # sums a tensor over the ranks, in place


class Site(NamedTuple):
    """Where a layer runs."""

    index: int  # type: ignore[assignment]  # in place of a tuple's method
    rope: Rope | None
    shard: Shard
    reduce: Reduce
    inputs: Any = None  # of each layer beside the hidden state, in a model that has them


class Residual(NamedTuple):
    """hidden += post_norm(sublayer(norm(hidden))). Either every one of a model's has a post-norm, or none has."""

    norm: Norm | None
    sublayer: Sublayer
    post_norm: Norm | None = None
    whole: bool = False  # every rank has all of the sublayer's result, and not a part of the sum
    scale: Tensor | None = None  # of the new hidden state


Embed = Callable[[Tensor, Tensor], Tensor]  # (tokens, out): returns `out`


class Mixer(Node):
    """The half of a layer that looks at other tokens, through a state that the engine keeps."""

    def state_spec(self, shard: Shard) -> StateSpec:
        raise NotImplementedError

    def bind(self, weights: Weights, site: Site) -> Sublayer:
        raise NotImplementedError


class Ffn(Node):
    """The half of a layer that takes each token alone."""

    def bind(self, weights: Weights, shard: Shard) -> Sublayer:
        raise NotImplementedError


@dataclass(frozen=True)
class LayerSpec(Node):
    mixer_norm: RmsNorm | None
    mixer: Mixer
    mixer_post_norm: RmsNorm | None
    ffn_norm: RmsNorm | None
    ffn: Ffn
    ffn_post_norm: RmsNorm | None
    rope: RopeSpec | None

    def bind(self, weights: Weights, site: Site) -> list[Residual]:
        mixer, ffn = self.mixer.bind(self.mixer.own(weights), site), self.ffn.bind(self.ffn.own(weights), site.shard)
        halves = (self.mixer_norm, mixer, self.mixer_post_norm), (self.ffn_norm, ffn, self.ffn_post_norm)
        return [
            Residual(before.bind(weights) if before else None, run, after.bind(weights) if after else None)
            for before, run, after in halves
        ]


@dataclass(frozen=True)
class ModelSpec(Node):
    embedding: Param
    layers: tuple[LayerSpec, ...]
    norm: RmsNorm
    head: Linear
    tied: bool  # whether a checkpoint may store the embedding and the head as one
    context: int  # the most positions
    renames: tuple[tuple[str, str], ...]  # patterns and replacements, from a checkpoint's names to those here
    _: KW_ONLY
    embedding_scale: float | None = None
    softcap: float | None = None  # of the logits
    overflows_fp16: bool = False  # as the family's published models are known to

    def contents(self) -> Iterator[Param]:
        yield self.embedding
        yield from super().contents()

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    def bind(self, weights: Weights, sites: Sequence[Site]) -> tuple[Embed, list[Residual]]:
        """All that comes before the last norm."""
        table, scale = weights[self.embedding.name], self.embedding_scale
        if scale is not None:  # rounded, as it was in Gemma's training
            scale = torch.tensor(scale, dtype=table.dtype, device="cpu").item()

        def embed(tokens: Tensor, out: Tensor) -> Tensor:
            torch.index_select(table, 0, tokens, out=out)
            return out.mul_(scale) if scale is not None else out

        layers = zip(self.layers, sites, strict=True)
        return embed, [step for layer, site in layers for step in layer.bind(layer.own(weights), site)]

    def state_specs(self, shard: Shard) -> list[StateSpec]:
        """One for each layer. Rank 0's are the largest."""
        return [layer.mixer.state_spec(shard) for layer in self.layers]
