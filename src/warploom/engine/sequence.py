"""A request as the core sees it, and the part of it that one step computes."""

import hashlib
from array import array
from typing import NamedTuple

from warploom.engine.messages import Add, Finished, FinishReason

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Sequence:
    def __init__(self, request: Add) -> None:
        self.id, self.name, self.stop_tokens = request.id, request.name, request.stop_tokens
        self.sampling, self.seed = request.sampling, request.seed
        self.tokens = request.prompt[:]
        self.length = len(self.tokens)  # which also counts tokens that are still being sampled
        self.final_length = self.length + request.max_new_tokens
        self.row = 0  # in the last step that sampled for it
        self.preemptions = self.reused_tokens = 0
        self.finished = False
        # The cache writes the rest.
        self.reserved = 0  # tokens that it has room for; none unless it is running
        self.computed = 0  # tokens whose keys and values are there
        self.block_table = array("i")
        self.published = 0  # of its pages
        self.borrowed = 0  # of those, the first ones, if it found them and has yet to get a token from them
        self.first_own = pages_for(self.final_length)  # the first that it has ever written itself
        self.suspected = 0  # as many, once they have given it logits that are not finite; it then shares nothing
        self._digests: list[bytes] = []

    def finish(self, reason: FinishReason, error: str | None = None) -> Finished:
        self.finished = True
        return Finished(self.id, reason, error, self.reused_tokens, self.preemptions)

    def digest(self, index: int) -> bytes:
        """Stands for all the tokens up to the end of that page."""
        while (known := len(self._digests)) <= index:
            before = self._digests[-1] if known else b""
            tokens = self.tokens[known * PAGE_TOKENS : (known + 1) * PAGE_TOKENS]
            self._digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return self._digests[index]


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    source: int | None  # the previous step's row that samples its one token, or None if the host has its tokens
