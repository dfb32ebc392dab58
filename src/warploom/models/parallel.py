"""The decoder of one rank's shard. Each layer's two partial results are summed over the ranks."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from warploom.comm.api import Communicator
from warploom.models.decoder import Batch, Decoder, Mixture
from warploom.models.shard import share_of, words_each
from warploom.ops.norm.api import Norm


class ShardedDecoder(Decoder):
    """Until it is given a communicator it meets no peer: it launches all its own kernels, for meaningless results."""

    def __init__(self, part: Any, positions: int, rank: int, ranks: int) -> None:
        super().__init__(part, positions)
        self.comm: Communicator | None = None
        self.ranks = ranks
        # An all-reduce applies the norm that follows it. The first layer and the head keep their own.
        self.mlp_norms = {layer: layer.mlp.pop_norm() for layer in self.layers}
        self.next_norms = {layer: after.qkv.options.pop("norm") for layer, after in pairwise(self.layers)}
        for layer in self.layers:
            if isinstance(layer.mlp, Mixture):
                own, experts = share_of(part.config, rank, ranks).experts, layer.mlp.router.weights[0].shape[0]
                ids = [expert - own.start if expert in own else -1 for expert in range(experts)]
                layer.mlp.own_ids = self.embedding.new_tensor(ids, dtype=torch.int32)

    def _sum(self, partial: Tensor, residual: Tensor, norm: Norm | None) -> Any:
        """Leaves the sum and the residual in `partial`, and returns the norm of that."""
        return self.comm.all_reduce(partial, residual=residual, norm=norm).normed if self.comm else partial

    def __call__(self, batch: Batch, hidden: Tensor) -> None:
        x, middle = torch.index_select(self.embedding, 0, batch.tokens, out=hidden), torch.empty_like(hidden)
        for layer in self.layers:
            x = self._sum(layer.output(layer.attend(x, batch), out=middle), hidden, self.mlp_norms[layer])
            x = self._sum(layer.mlp(x, hidden), middle, self.next_norms.get(layer))

    def logits(self, hidden: Tensor) -> Tensor:
        """Every rank gets the same bits, and so samples the same tokens, whatever its card or tuning file."""
        own = hidden.new_empty(len(hidden), words_each(self.vocabulary, self.ranks))
        self.head(hidden, out=own[:, : self.head.weights[0].shape[0]])
        parts = own.new_empty(self.ranks, *own.shape)
        if self.comm:
            self.comm.all_gather(parts.flatten(0, 1), own)
        return parts.transpose(0, 1).flatten(1)[:, : self.vocabulary]
