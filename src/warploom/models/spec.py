"""A model as data: a tree of frozen records, named as its weights are in a checkpoint. It holds no tensor."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from warploom.models.shard import Shard, Split
from warploom.models.weights import alike
from warploom.ops.attention.rope import Rope
from warploom.ops.linear.api import linear
from warploom.ops.norm.api import Norm

Weights = Mapping[str, Any]  # tensors by name, of which the matrices may be packed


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

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size if isinstance(axis, Split) else axis for axis in self.axes)

    @property
    def quantizable(self) -> bool:
        """The large matrices, which are those that ranks divide: not the embedding or a router."""
        return len(self.axes) > 1 and self.axes != self.shape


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
    bias: bool = field(default=False, kw_only=True)

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    def contents(self) -> Iterator[Param]:
        yield Param("weight", (self.outputs, self.inputs))
        if self.bias:
            yield Param("bias", (self.outputs,), first_rank_only=isinstance(self.inputs, Split))


def projection(weights: Weights, *layers: Linear, **options: Any) -> Callable[..., Tensor]:
    """`wl.linear` for layers that read the same input, as one launch."""
    matrices = alike([weights[layer.weight] for layer in layers])
    biases = tuple(weights.get(f"{layer.name}.bias") for layer in layers)
    bias = biases if any(each is not None for each in biases) else None
    return partial(linear, weight=matrices, bias=bias, constant_weight=True, **options)


@dataclass(frozen=True)
class RmsNorm(Node):
    width: int
    eps: float

    def contents(self) -> Iterator[Param]:
        yield Param("weight", (self.width,))

    def bind(self, weights: Weights) -> Norm:
        return Norm.rms(weights[f"{self.name}.weight"], float(self.eps))


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...] = field(repr=False)  # whose last bits may depend on the host
    scale: float

    def tables(self, positions: int, device: torch.device) -> Rope:
        """Not by a matmul, as in Transformers, which would round the positions under PyTorch's precision settings."""
        exact: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
        angles = torch.arange(positions, **exact)[:, None] * torch.tensor(self.frequencies, **exact)
        return Rope((angles.cos() * self.scale).to(device), (angles.sin() * self.scale).to(device))


class KvSpec(NamedTuple):
    """What a layer caches for each token, on one rank."""

    kv_heads: int
    head_dim: int


class Batch(Protocol):
    """The tokens of one forward pass, and the engine's cache of those before them."""

    @property
    def tokens(self) -> Tensor: ...

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Appends k and v to that layer's cache, and attends, with these options of `wl.paged_attention`."""


# (x, batch, norm, residual, out): returns `out`, which gets f(norm(x)) + residual. norm and residual may be None.
Sublayer = Callable[[Tensor, Batch, Norm | None, Tensor | None, Tensor], Tensor]


class Mixer(Node):
    """The half of a layer that looks at other tokens, through a state that the engine keeps."""

    def state_spec(self, shard: Shard) -> KvSpec:
        raise NotImplementedError

    def bind(self, weights: Weights, index: int, rope: Rope) -> Sublayer:
        raise NotImplementedError


class Ffn(Node):
    """The half of a layer that takes each token alone."""

    def bind(self, weights: Weights, shard: Shard) -> Sublayer:
        raise NotImplementedError


@dataclass(frozen=True)
class LayerSpec(Node):
    mixer_norm: RmsNorm
    mixer: Mixer
    ffn_norm: RmsNorm
    ffn: Ffn
    rope: RopeSpec


@dataclass(frozen=True)
class ModelSpec(Node):
    embedding: Param
    layers: tuple[LayerSpec, ...]
    norm: RmsNorm
    head: Linear
    tied: bool  # whether a checkpoint may store the embedding and the head as one
    context: int  # the most positions
    renames: tuple[tuple[str, str], ...]  # patterns and replacements, from a checkpoint's names to those here

    def contents(self) -> Iterator[Param]:
        yield self.embedding
        yield from super().contents()

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    def state_specs(self, shard: Shard) -> list[KvSpec]:
        """One for each layer. Rank 0's are the largest."""
        return [layer.mixer.state_spec(shard) for layer in self.layers]
