"""The layout of a rank's workspace, for workspace.cuh."""

from typing import NamedTuple

import torch

from warploom.comm.call import MAX_RANKS
from warploom.runtime.layout import VECTOR_BYTES

DEFAULT_BYTES, MIN_BYTES, MAX_BYTES = 64 << 20, 1 << 20, 4 << 30
MAX_BLOCKS, HALVES = 64, 2
FLAGS_BYTES, MESSAGE_BYTES = 128, 32
MESSAGES_AT = 16 << 10
LAMPORT_AT = MESSAGES_AT + HALVES * MAX_BLOCKS * MAX_RANKS * MESSAGE_BYTES
_LAMPORT_FRACTION = 4  # one-shot's Lamport buffers take one part in so many, and the staging buffer the rest
_LINE_VECTORS = 8


def _whole_lines(vectors: int) -> int:
    return vectors // _LINE_VECTORS * _LINE_VECTORS


class Workspace(NamedTuple):
    nbytes: int
    ranks: int

    @property
    def lamport_vectors(self) -> int:
        """Vectors in one half, from one sender."""
        return _whole_lines(self.nbytes // _LAMPORT_FRACTION // (HALVES * self.ranks * VECTOR_BYTES))

    @property
    def staging_at(self) -> int:
        return LAMPORT_AT + HALVES * self.ranks * self.lamport_vectors * VECTOR_BYTES

    def block_lamport(self, blocks: int) -> int:
        return _whole_lines(self.lamport_vectors // blocks)

    def block_staging(self, blocks: int) -> int:
        """Vectors, in whole lines for each rank."""
        return _whole_lines((self.nbytes - self.staging_at) // (VECTOR_BYTES * blocks * self.ranks)) * self.ranks

    def prepare(self, memory: torch.Tensor, epoch: int = 0) -> None:
        """Make `memory` as it is between calls. epoch: where the counts of calls and barriers start."""
        memory[:MESSAGES_AT] = 0
        memory[MESSAGES_AT : self.staging_at] = 0xFF  # SENTINEL
        # Each block's epoch, and the count of calls that follows the last block's flags.
        memory[: (MAX_BLOCKS + 1) * FLAGS_BYTES].view(torch.int64).view(MAX_BLOCKS + 1, -1)[:, 0] = epoch
