"""A request as the core sees it, and the part of it that one step computes."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warploom.engine.messages import Add, Finished, FinishReason

NO_BLOCK = -1


class Sequence:
    def __init__(self, request: Add) -> None:
        self.id, self.name, self.stop_tokens = request.id, request.name, request.stop_tokens
        self.sampling, self.seed = request.sampling, request.seed
        self.tokens = request.prompt[:]
        self.length = len(self.tokens)  # which also counts tokens that are still being sampled
        self.prompt_length = self.length
        self.final_length = self.length + request.max_new_tokens
        self.row = 0  # in the last step that sampled for it
        self.preemptions = self.reused_tokens = self.cached_tokens = 0
        self.running = self.finished = False
        self.fill_mask: Callable[[np.ndarray], None] | None = None  # overwrites it with the tokens that may come next
        self.adjusted = bool(self.sampling.min_p or self.sampling.has_offsets)
        self.scored = self.sampling.logprobs is not None or self.sampling.prompt_logprobs is not None
        self.prompt_scores = bytearray()
        self.scores: list[bytes] = []  # that go with the token which has just been collected
        # The cache writes the rest.
        self.reserved = 0  # tokens that it has room for
        self.computed = 0  # tokens that the cache stands for
        self.block_table = array("i")  # for each page, a block or NO_BLOCK for each group of attention layers
        self.state: list[int] = []  # a block for each group of recurrent layers
        self.source: list[int] = []  # the snapshot that the planned step reads in place of those, if any
        self.load = 0  # the last copy from host memory that its borrowed pages need, if any
        self.complete = 0  # of its pages, those that are full of tokens that the host has
        self.borrowed = 0  # of those, the first ones, if it found them and has yet to get a token from them
        self.first_own = self.final_length  # the first that it has ever written itself
        self.suspected = 0  # as many, once they have given it logits that are not finite; it then shares nothing
        self.checkpoints: set[int] = set()  # in pages: its cached prefix, where it branched off, and its prompt
        self.snapshot = 0  # in pages: the last that it left behind
        self.digests: list[bytes] = []

    @property
    def prompt_top(self) -> int | None:
        """Its `prompt_logprobs`, until they are all launched. Pages hold no logits, so till then it can reuse none."""
        return self.sampling.prompt_logprobs if self.length == self.prompt_length else None

    def finish(self, reason: FinishReason, error: str | None = None) -> Finished:
        self.finished = True
        return Finished(self.id, reason, error, self.reused_tokens, self.preemptions, self.cached_tokens)


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    source: int | None  # the previous step's row that samples its one token, or None if the host has its tokens
