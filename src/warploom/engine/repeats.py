"""The tokens that a repetition penalty applies to. They stay on the device, where the newest one is known first."""

import numpy as np
import torch

from warploom.engine.queues import SLOTS, Queue
from warploom.engine.sequence import Chunk, Sequence
from warploom.ops.sample.choice import BYTE_BITS
from warploom.runtime.integers import ceil_div


class SeenTokens:
    """A sequence keeps its bitmap while it samples in one step after another, and the sampler adds each token."""

    def __init__(self, rows: int, vocabulary: int, device: torch.device, queue: Queue) -> None:
        self.vocabulary, self.queue = vocabulary, queue
        self.bitmaps = torch.zeros(rows, ceil_div(vocabulary, BYTE_BITS), dtype=torch.uint8, device=device)
        size = self.bitmaps.numel()
        buffers = (queue.staging(ceil_div(size, torch.int32.itemsize)) for _ in range(SLOTS))
        self.staging = [buffer.view(torch.uint8)[:size].view(rows, -1) for buffer in buffers]
        self.rows: dict[Sequence, int] = {}

    def place(self, chunks: list[Chunk], slot: int) -> dict[Sequence, int]:
        """The bitmap of each chunk's sequence. Where the host has all its tokens, this uploads a new one."""
        self.rows = {chunk.sequence: self.rows[chunk.sequence] for chunk in chunks if chunk.source is not None}
        if len(self.rows) < len(chunks):
            free = set(range(len(self.bitmaps))).difference(self.rows.values())
            for chunk in chunks:
                if chunk.source is None:
                    self._upload(chunk.sequence, free.pop(), slot)
        return self.rows

    def _upload(self, sequence: Sequence, row: int, slot: int) -> None:
        seen = np.zeros(self.vocabulary, bool)
        seen[np.array(sequence.tokens)] = True
        self.staging[slot][row].numpy()[:] = np.packbits(seen, bitorder="little")
        self.queue.copy(self.bitmaps[row], self.staging[slot][row])
        self.rows[sequence] = row
