"""Sampling again, from a step's logits, the rows that need more than its own sampler does.

This is queued only once the host has the tokens of the step before, which the device finishes while this step's layers
are already queued. So masks and penalties can depend on every token, and the device does not wait for them. No earlier
upload is then under way, and one staging buffer is enough.
"""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from warploom.engine.queues import Queue
from warploom.engine.sequence import Sequence
from warploom.ops.sample.api import sample_adjusted
from warploom.ops.sample.choice import ADJUSTED_WORDS, ADJUSTMENT, MASK_BITS, NONE
from warploom.runtime.integers import ceil_div, round_up
from warploom.runtime.layout import VECTOR


class _Offsets:
    """What is added to a sequence's logits: its bias, less its penalties. A row of the device's table mirrors it."""

    def __init__(self, sequence: Sequence, row: int) -> None:
        self.sampling, self.row, self.length = sequence.sampling, row, len(sequence.tokens)
        self.bias, self.counts = dict(self.sampling.logit_bias), Counter(sequence.tokens[sequence.prompt_length :])

    def __getitem__(self, token: int) -> float:
        count, sampling = self.counts[token], self.sampling
        return self.bias.get(token, 0) - (count and sampling.presence_penalty + count * sampling.frequency_penalty)

    def dense(self, width: int) -> Tensor:
        values, tokens = np.zeros(width, np.float32), [*self.bias, *self.counts]
        values[tokens] = [self[token] for token in tokens]
        return torch.from_numpy(values)


class Adjuster:
    def __init__(self, rows: int, vocabulary: int, device: torch.device, queue: Queue) -> None:
        self.choices = torch.zeros(rows, ADJUSTED_WORDS, dtype=torch.int32, device=device)
        self.masks = self.choices.new_zeros(rows, ceil_div(vocabulary, MASK_BITS))
        self.offsets = self.choices.new_empty(rows, round_up(vocabulary, VECTOR), dtype=torch.float32)
        self.staged_choices = queue.staging(self.choices.numel()).view(rows, -1)
        self.staged_masks = queue.staging(self.masks.numel()).view(rows, -1)
        self.held: dict[Sequence, _Offsets] = {}

    def compute(self, logits: Tensor, seen: Tensor, out: Tensor) -> None:
        sample_adjusted(logits, self.choices[: len(logits)], seen, out, self.offsets, self.masks)

    def upload(self, rows: list[tuple[int, Sequence, bytes]], queue: Queue) -> None:
        """rows: each one's place in the step, its sequence and its choice."""
        self._place_offsets([sequence for _, sequence, _ in rows if sequence.sampling.has_offsets], queue)
        choices, masks, masked = self.staged_choices.numpy(), self.staged_masks.numpy(), 0
        choices[:] = 0
        for row, sequence, choice in rows:
            sampling, newest, mask_row = sequence.sampling, sequence.tokens[-1], NONE
            if sequence.fill_mask:
                sequence.fill_mask(masks[mask_row := masked])
                masked += 1
            margin = -sampling.temperature * math.log(sampling.min_p) if sampling.min_p else math.inf
            offsets = (held.row, newest, held[newest]) if (held := self.held.get(sequence)) else (NONE, 0, 0)
            choices[row] = np.frombuffer(choice + ADJUSTMENT.pack(True, margin, *offsets, mask_row), np.int32)
        queue.copy(self.choices, self.staged_choices)
        if masked:
            queue.copy(self.masks[:masked], self.staged_masks[:masked])

    def _place_offsets(self, sequences: list[Sequence], queue: Queue) -> None:
        """A sequence keeps its row while it samples in one step after another, each of which changes one offset."""
        earlier, self.held = self.held, {}
        for sequence in sequences:
            if (held := earlier.get(sequence)) and held.length + 1 == len(sequence.tokens):
                held.length += 1
                held.counts[sequence.tokens[-1]] += 1
                self.held[sequence] = held
        if new := [sequence for sequence in sequences if sequence not in self.held]:
            free = set(range(len(self.offsets))).difference(held.row for held in self.held.values())
            for sequence in new:
                held = self.held[sequence] = _Offsets(sequence, free.pop())
                queue.copy(self.offsets[held.row], held.dense(self.offsets.shape[1]))  # too seldom to pin memory for
