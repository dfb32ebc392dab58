"""The logprobs of a step: of the tokens that it samples, and of the prompts that it reads.

A prompt's logits exist for only a slab of the step's tokens at a time, however long the step is.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warploom.engine.queues import SLOTS, Queue
from warploom.engine.sequence import Chunk, Sequence
from warploom.ops.sample.api import score
from warploom.ops.sample.choice import SCORE_WORDS, score_words

SLAB_TOKENS = 128  # about as many as the head can multiply in the time that it takes to read


class Span(NamedTuple):
    """Positions of a prompt whose next tokens a step scores."""

    sequence: Sequence
    start: int
    places: slice  # among the step's tokens
    top: int


class Scorer:
    def __init__(self, rows: int, tokens: int, device: torch.device, queue: Queue) -> None:
        self.slab = min(SLAB_TOKENS, tokens)
        self.slab_starts = [min(start, tokens - self.slab) for start in range(0, tokens, self.slab)]  # all are whole
        self.counts = torch.zeros(rows, dtype=torch.int32, device=device)
        self.targets = self.counts.new_zeros(tokens, 2)  # each one's next token, and its count
        self.of_answers, self.of_prompts = (self.counts.new_zeros(size, SCORE_WORDS) for size in (rows, tokens))

        def staged(tensor: Tensor) -> Tensor:
            return queue.staging(tensor.numel()).view(tensor.shape)

        self.staged_targets = [staged(self.targets) for _ in range(SLOTS)]
        # These are used only once the step before has been collected.
        self.staged_counts, self.answers, self.prompts = map(staged, (self.counts, self.of_answers, self.of_prompts))

    def compute_prompts(self, logits: Tensor, start: int) -> None:
        places = slice(start, start + self.slab)
        score(logits, self.targets[places, 0], self.targets[places, 1], self.of_prompts[places])

    def compute_answers(self, logits: Tensor, tokens: Tensor) -> None:
        score(logits, tokens, self.counts[: len(logits)], self.of_answers[: len(logits)])

    def upload_prompts(self, chunks: list[Chunk], slot: int, queue: Queue) -> list[Span]:
        spans, place = [], 0
        for sequence, start, end, _ in chunks:
            if (top := sequence.prompt_top) is not None and (count := min(end, sequence.prompt_length - 1) - start):
                spans.append(Span(sequence, start, slice(place, place + count), top))
            place += end - start
        if spans:
            targets = self.staged_targets[slot].numpy()
            targets[:] = 0
            for sequence, start, places, top in spans:
                targets[places, 0] = sequence.tokens[start + 1 : start + 1 + places.stop - places.start]
                targets[places, 1] = 1 + top
            queue.copy(self.targets, self.staged_targets[slot])
        return spans

    def slabs(self, spans: list[Span]) -> list[int]:
        """The starts of those that the spans touch."""
        touched = (range(at.start // self.slab, (at.stop - 1) // self.slab + 1) for _, _, at, _ in spans)
        return [self.slab_starts[slab] for slab in sorted({slab for slabs in touched for slab in slabs})]

    def upload_answers(self, rows: list[tuple[int, Sequence]], queue: Queue) -> None:
        counts = self.staged_counts.numpy()
        counts[:] = 0
        for row, sequence in rows:
            if (top := sequence.sampling.logprobs) is not None:
                counts[row] = 1 + top
        queue.copy(self.counts, self.staged_counts)

    def download(self, rows: list[tuple[int, Sequence]], spans: list[Span], queue: Queue) -> None:
        if any(sequence.sampling.logprobs is not None for _, sequence in rows):
            queue.copy(self.answers, self.of_answers)
        if spans:
            places = slice(spans[0].places.start, spans[-1].places.stop)
            queue.copy(self.prompts[places], self.of_prompts[places])

    def read(self, rows: list[tuple[int, Sequence]], spans: list[Span], outcomes: list[list[int]]) -> None:
        """Sets the `scores` of the rows' sequences. A first token fails if any position before it had no softmax."""
        answers, prompts = self.answers.numpy(), self.prompts.numpy()
        for sequence, start, places, top in spans:  # one that was preempted starts again
            scores = prompts[places, : score_words(top)]
            sequence.prompt_scores[start * scores[0].nbytes :] = scores.tobytes()
        for row, sequence in rows:
            sampling, sequence.scores = sequence.sampling, []
            if sampling.prompt_logprobs is not None and len(sequence.tokens) == sequence.prompt_length:
                sequence.scores.append(whole := bytes(sequence.prompt_scores))
                logprobs = np.frombuffer(whole, np.float32)[:: score_words(sampling.prompt_logprobs)]
                outcomes[row][1] |= bool(np.isnan(logprobs).any())
            if sampling.logprobs is not None:
                sequence.scores.append(answers[row, : score_words(sampling.logprobs)].tobytes())
