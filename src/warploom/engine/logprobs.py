"""Logprobs on the caller's side. They come from the core as the bytes that the kernel wrote."""

import math
import struct
from collections.abc import Iterable
from typing import NamedTuple

from warploom.engine.messages import Add


class Logprob(NamedTuple):
    """Of the model's own distribution, which no sampling option changes."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, the likeliest first, and none that is impossible


def _unpacked(tokens: Iterable[int], scores: bytes, top: int) -> list[Logprob]:
    found = []
    for token, (logprob, *pairs) in zip(tokens, struct.iter_unpack("<f" + "if" * top, scores), strict=True):
        ranked = zip(pairs[::2], pairs[1::2], strict=True)
        found.append(Logprob(token, logprob, {other: theirs for other, theirs in ranked if theirs > -math.inf}))
    return found


def of_answer(add: Add, scores: list[bytes], tokens: list[int], start: int = 0) -> list[Logprob] | None:
    """scores: all that `Outputs` has had for the request. tokens: those of its answer from `start` on."""
    if add.sampling.logprobs is None:
        return None
    start += add.sampling.prompt_logprobs is not None
    return _unpacked(tokens, b"".join(scores[start : start + len(tokens)]), add.sampling.logprobs)


def of_prompt(add: Add, scores: list[bytes]) -> list[Logprob | None] | None:
    """Nothing predicts the first token. A request that was cancelled before its answer began has none."""
    if add.sampling.prompt_logprobs is None or not scores:
        return None
    return [None, *_unpacked(add.prompt[1:], scores[0], add.sampling.prompt_logprobs)]
