"""What a layer keeps between steps, on one rank, and how it reaches that during one."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class KvSpec(NamedTuple):
    """A key and a value for each token, until it is behind the window. With no heads, nothing."""

    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None = None


class RecurrentSpec(NamedTuple):
    """Tensors that stand for all of a sequence so far. A dtype is the least that will do; None is the model's."""

    tensors: tuple[tuple[tuple[int, ...], torch.dtype | None], ...]


StateSpec = KvSpec | RecurrentSpec


class Recurrent(NamedTuple):
    """A layer's state in one step, as `wl.gated_delta_net` takes it."""

    pools: tuple[Tensor, ...]  # those of its spec, each with the slot as a first axis
    slots: Tensor  # where each sequence's state goes, or -1 for padding
    sources: Tensor  # where it comes from, or -1 for zeros
    query_starts: Tensor | None


class Batch(Protocol):
    """The tokens of one forward pass, and the engine's cache of those before them."""

    @property
    def tokens(self) -> Tensor: ...

    def attend(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, **options: Any) -> Tensor:
        """Appends any k and v to that layer's cache, and attends, with these options of `wl.paged_attention`."""

    def recurrent(self, layer: int) -> Recurrent: ...
