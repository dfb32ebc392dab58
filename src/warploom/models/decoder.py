"""A loaded model's forward pass, whole or on one of several ranks."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from warploom.comm.api import Communicator
from warploom.models.loader import Model
from warploom.models.shard import Vocabulary
from warploom.models.spec import Batch, Sublayer, projection
from warploom.ops.norm.api import Norm


class Decoder:
    """Each sublayer's first GEMM applies its norm, and its last adds the residual."""

    def __init__(self, model: Model, positions: int) -> None:
        spec, weights, self.shard = model
        self.embedding, self.vocabulary = weights[spec.embedding.name], spec.vocabulary
        self.kv_shapes = spec.state_specs(self.shard)
        self.head = projection(weights, spec.head, norm=spec.norm.bind(weights))
        self.sublayers: list[tuple[Norm, Sublayer]] = []
        tables = {rope: rope.tables(positions, model.device) for rope in {layer.rope for layer in spec.layers}}
        for index, layer in enumerate(spec.layers):
            own = layer.own(weights)
            mixer = layer.mixer.bind(layer.mixer.own(own), index, tables[layer.rope])
            ffn = layer.ffn.bind(layer.ffn.own(own), self.shard)
            self.sublayers += (layer.mixer_norm.bind(own), mixer), (layer.ffn_norm.bind(own), ffn)

    def __call__(self, batch: Batch, hidden: Tensor) -> None:
        """Leaves the last layer's result in `hidden` [tokens, width], for the head."""
        torch.index_select(self.embedding, 0, batch.tokens, out=hidden)
        for norm, sublayer in self.sublayers:
            sublayer(hidden, batch, norm, hidden, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)


class ShardedDecoder(Decoder):
    """An all-reduce sums each sublayer's partial results, adds the residual and applies the next norm.

    Until it is given a communicator it meets no peer: it launches all its own kernels, for meaningless results.
    """

    comm: Communicator | None = None

    def __call__(self, batch: Batch, hidden: Tensor) -> None:
        x: Any = torch.index_select(self.embedding, 0, batch.tokens, out=hidden)
        residual, out = hidden, torch.empty_like(hidden)  # they alternate, and each layer ends in `hidden`
        (first_norm, *next_norms), sublayers = zip(*self.sublayers, strict=True)
        for index, (sublayer, next_norm) in enumerate(zip_longest(sublayers, next_norms)):
            x = sublayer(x, batch, None if index else first_norm, None, out)
            if self.comm:
                x = self.comm.all_reduce(x, residual=residual, norm=next_norm).normed
            residual, out = out, residual

    def logits(self, hidden: Tensor) -> Tensor:
        """Every rank gets the same bits, and so samples the same tokens, whatever its GPU or tuning file."""
        vocabulary = Vocabulary(self.vocabulary)
        own = hidden.new_empty(len(hidden), vocabulary.padded(self.shard))
        self.head(hidden, out=own[:, : len(vocabulary.part(self.shard))])
        parts = own.new_empty(self.shard.ranks, *own.shape)
        if self.comm:
            self.comm.all_gather(parts.flatten(0, 1), own)
        return parts.transpose(0, 1).flatten(1)[:, : self.vocabulary]
