"""All that goes into and comes out of the engine's core: plain values, which can be pickled."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

RequestId = tuple[int, int]  # the number of its call, and its place in that
FinishReason = Literal["stop", "length", "cancelled", "error"]


class SamplingParams(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 for none
    repetition_penalty: float = 0.0  # likewise
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # by token, with -inf for one that is suppressed
    logprobs: int | None = None  # how many of the likeliest tokens come with each, or None for no logprobs
    prompt_logprobs: int | None = None

    @property
    def has_offsets(self) -> bool:
        return bool(self.logit_bias or self.presence_penalty or self.frequency_penalty)


class Drawn(int):
    """A seed that the caller left to chance."""


class Add(NamedTuple):
    """Start a request. It must fit the model's context and the cache."""

    id: RequestId
    prompt: "array[int]"
    max_new_tokens: int
    sampling: SamplingParams = SamplingParams()
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    name: str = "the prompt"  # for errors
    grammar: str | None = None  # that the answer follows: see grammar.py


class Abort(NamedTuple):
    """End those of these requests that have not ended."""

    ids: list[RequestId]
    error: str | None = None


class Signal(Enum):
    CHECK_WEIGHTS = auto()  # they may have been written: see guard.py
    PAUSE = auto()  # launch nothing in this step; the weights may be written once nothing is in flight


Message = Add | Abort | Signal


class Finished(NamedTuple):
    id: RequestId
    reason: FinishReason
    error: str | None = None
    reused_tokens: int = 0
    preemptions: int = 0
    cached_tokens: int = 0  # the reused tokens of its first admission, which others had computed


@dataclass
class Outputs:
    """Of one step. A request's tokens come before its end."""

    ids: list[RequestId] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # one for each of `ids`
    # Before the tokens: a prompt's logprobs with its first token, and then each token's. See logprobs.py.
    scores: list[tuple[RequestId, bytes]] = field(default_factory=list)
    finished: list[Finished] = field(default_factory=list)
    preemptions: int = 0


class Ready(NamedTuple):
    """The first message from a core in another process."""

    name: str  # the model's
    attributes: dict[str, Any]  # of the `Engine`, but for those that hold the model or the core
