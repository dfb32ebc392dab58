"""A loaded model's forward pass, whole or on one of several ranks."""

import weakref
from typing import Any

import torch
from torch import Tensor

from warploom.comm.api import Communicator
from warploom.models.loader import Model
from warploom.models.shard import Shard, Vocabulary
from warploom.models.spec import Site, projection
from warploom.models.state import Batch
from warploom.ops.norm.api import add_norm


def _soft_cap(logits: Tensor, cap: float) -> Tensor:
    return torch.tanh(logits / cap) * cap


class Decoder:
    """Each sublayer's first GEMM applies its norm, and its last adds the residual. With post-norms, one kernel
    between two sublayers does all of that instead.
    """

    def __init__(self, model: Model, positions: int) -> None:
        spec, weights, self.shard = model
        self.embedding, self.vocabulary = weights[spec.embedding.name], spec.vocabulary
        self.logits_width = spec.vocabulary  # of the room that `logits` needs
        self.state_specs = spec.state_specs(self.shard)
        self.largest_state_specs = spec.state_specs(Shard(0, self.shard.ranks))
        capped = {} if spec.softcap is None else {"epilogue": _soft_cap, "operands": (float(spec.softcap),)}
        self.head = projection(weights, spec.head, norm=spec.norm.bind(weights), **capped)
        ropes = [layer.rope for layer in spec.layers]
        tables = {rope: rope.tables(positions, model.device, spec.context) if rope else None for rope in set(ropes)}
        this = weakref.proxy(self)  # a cycle would hold the weights until the next collection
        sites = [Site(index, tables[rope], self.shard, lambda x: this.reduce(x)) for index, rope in enumerate(ropes)]
        self.embed, self.steps = spec.bind(weights, sites)
        self.next_norms = [*(step.norm for step in self.steps[1:]), None]

    def reduce(self, partial: Tensor) -> Tensor:
        return partial

    def __call__(self, batch: Batch, hidden: Tensor) -> None:
        """Leaves the last layer's result in `hidden` [tokens, width], for the head."""
        x = self.embed(batch.tokens, hidden)
        for index, (step, next_norm) in enumerate(zip(self.steps, self.next_norms, strict=True)):
            if step.post_norm:
                x = step.sublayer(x, batch, None if index else step.norm, None, torch.empty_like(hidden))
                x = add_norm(hidden, x if step.whole else self.reduce(x), step.post_norm, step.scale, next_norm)
            else:
                step.sublayer(hidden, batch, step.norm, hidden, hidden)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """out: dense [rows, logits_width], whose first columns they then are."""
        return self.head(hidden, out=out)


class ShardedDecoder(Decoder):
    """An all-reduce sums each sublayer's partial results. It also adds the residual and applies the next norm, unless
    a post-norm comes between.

    Until it is given a communicator it meets no peer: it launches all its own kernels, for meaningless results.
    """

    comm: Communicator | None = None

    def __init__(self, model: Model, positions: int) -> None:
        super().__init__(model, positions)
        self.logits_width = Vocabulary(self.vocabulary).padded(self.shard) * self.shard.ranks

    def reduce(self, partial: Tensor) -> Tensor:
        if self.comm:
            self.comm.all_reduce(partial)
        return partial

    def __call__(self, batch: Batch, hidden: Tensor) -> None:
        if self.steps[0].post_norm:
            return super().__call__(batch, hidden)
        x: Any = self.embed(batch.tokens, hidden)
        residual, out = hidden, torch.empty_like(hidden)  # they alternate, and each layer ends in `hidden`
        for index, (step, next_norm) in enumerate(zip(self.steps, self.next_norms, strict=True)):
            x = step.sublayer(x, batch, None if index else step.norm, None, out)
            if self.comm:
                x = self.comm.all_reduce(x, residual=residual, norm=next_norm).normed
            residual, out = out, residual

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank gets the same bits, and so samples the same tokens, whatever its GPU or tuning file."""
        vocabulary = Vocabulary(self.vocabulary)
        own = hidden.new_empty(len(hidden), vocabulary.padded(self.shard))
        self.head(hidden, out=own[:, : len(vocabulary.part(self.shard))])
        out = hidden.new_empty(len(hidden), self.logits_width) if out is None else out
        by_rank = out.view(len(hidden), self.shard.ranks, -1).transpose(0, 1)
        parts = by_rank if by_rank.is_contiguous() else own.new_empty(by_rank.shape)
        if self.comm:
            self.comm.all_gather(parts.flatten(0, 1), own)
        if parts is not by_rank:
            by_rank.copy_(parts)
        return out[:, : self.vocabulary]
