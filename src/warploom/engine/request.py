"""A request on its caller's side: its text, its stop strings, and waiting for it."""

import contextlib
import math
import threading
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from warploom.engine.logprobs import Logprob, of_answer, of_prompt
from warploom.engine.messages import Add, Finished
from warploom.engine.reply import Reply, ReplyFormat, ToolCall
from warploom.engine.text import Codec, StopWatcher, StreamedText, before_stop
from warploom.engine.waking import LoopEvent


@dataclass(frozen=True)
class Result:
    """A request's new tokens, or in a stream the next of them."""

    token_ids: list[int]  # including the one that ended the request
    text: str | None  # what they add to the prompt's, without special tokens, up to any stop; None with no tokenizer
    finish_reason: str | None  # "stop", "length", "cancelled" or "tool_calls"; None until a stream's last piece
    logprobs: list[Logprob] | None = None  # if asked for, one for each of token_ids
    prompt_logprobs: list[Logprob | None] | None = None  # likewise of the prompt, in a stream's first piece
    reasoning: str | None = None  # in a chat, whose text is then without it and without the calls
    tool_calls: list[ToolCall] = field(default_factory=list)  # in a stream, each is whole in one piece


class RequestState:
    """Once it is submitted, only the client's thread changes it."""

    def __init__(self, add: Add, codec: Codec | None, stops: tuple[str, ...], reply: ReplyFormat | None = None) -> None:
        self.add, self.codec, self.stops, self.reply = add, codec, stops, reply
        self.before: Sequence[int] = () if reply else add.prompt  # whose text the answer's continues
        self.watcher = StopWatcher(codec, self.before, stops) if codec and stops else None
        self.tokens: list[int] = []
        self.scores: list[bytes] = []  # each comes before its token
        self.stopped = False  # by a string
        self.finished: Finished | None = None
        self.cause: BaseException | None = None  # of a failure of the whole engine
        self.ended = threading.Event()
        self.listeners: list[threading.Event | LoopEvent] = []  # the streams; nobody else is woken for a token
        self.waiters: list[LoopEvent] = []  # the tasks that await the end
        self.submitted_at = self.first_token_at = 0.0  # by time.perf_counter
        self.span: Any = None

    def accept(self, token: int) -> bool:
        """Returns whether this token completes a stop string."""
        if self.stopped:
            return False
        self.tokens.append(token)
        if self.watcher and self.watcher.stops_at(token):
            self.stopped = True
        elif self.listeners:
            self._wake()
        return self.stopped

    def outcome(self, finished: Finished, cause: BaseException | None) -> Finished:
        """Nothing that happened after a stop string counts."""
        if self.stopped:
            return finished._replace(reason="stop", error=None)
        if cause:
            return finished._replace(reason="error", error=f"the engine failed while it held this request: {cause}")
        return finished

    def end(self, finished: Finished, cause: BaseException | None) -> None:
        self.cause, self.finished = cause, finished
        self.ended.set()
        for waiter in tuple(self.waiters):
            waiter.set()
        self._wake()

    def _wake(self) -> None:
        for listener in tuple(self.listeners):
            listener.set()


class Client(Protocol):
    """What a request needs of whoever drives the core."""

    def cancel(self, *requests: RequestState) -> None: ...
    def check_may_wait(self, request: RequestState) -> None: ...


# Other tasks of a paused thread may await requests, so it takes a context to tell who is inside a pause.
_pauses: ContextVar[tuple[list[Client], ...]] = ContextVar("pauses", default=())


@contextlib.contextmanager
def inside_pause(client: Client) -> Iterator[None]:
    _pauses.set((*filter(None, _pauses.get()), pause := [client]))
    try:
        yield
    finally:
        pause.clear()  # in the contexts that were copied from this one too


def _scored(state: RequestState, piece: Result, start: int = 0) -> Result:
    """With the logprobs that were asked for. start: the tokens before the piece."""
    add, scores = state.add, state.scores
    if add.sampling.logprobs is None and add.sampling.prompt_logprobs is None:
        return piece
    prompt = None if start else of_prompt(add, scores)
    return replace(piece, logprobs=of_answer(add, scores, piece.token_ids, start), prompt_logprobs=prompt)


class _Reader:
    """A stream's place in its request. Once that has ended, a new reader's one piece is the whole result."""

    def __init__(self, state: RequestState) -> None:
        self.state, self.reply = state, state.reply and Reply(state.reply)
        self.text = StreamedText(state.codec, state.before, state.stops) if state.codec and not state.finished else None
        self.tokens = self.characters = 0
        self.done = False

    def read(self) -> Result | None:
        """All that has come since the last piece, if anything has."""
        if self.state.finished:
            return self.rest()
        new = self.state.tokens[self.tokens :]
        return self._piece(new, self.text.add(new) if self.text else None, None) if new else None

    def rest(self) -> Result:
        state, self.done = self.state, True
        assert state.finished
        if state.finished.error:
            raise RuntimeError(state.finished.error) from state.cause
        text = before_stop(state.codec.answer(state.before, state.tokens), state.stops) if state.codec else None
        return self._piece(state.tokens[self.tokens :], text and text[self.characters :], state.finished.reason)

    def _piece(self, tokens: list[int], text: str | None, reason: str | None) -> Result:
        start, self.tokens, self.characters = self.tokens, self.tokens + len(tokens), self.characters + len(text or "")
        if not self.reply:
            return _scored(self.state, Result(tokens, text, reason), start)
        text, reasoning, calls = self.reply.add(text or "", last=self.done)
        reason = "tool_calls" if reason == "stop" and self.reply.calls else reason
        return _scored(self.state, Result(tokens, text, reason, reasoning=reasoning or None, tool_calls=calls), start)


class Request:
    """What `Engine.submit` returns. Any thread may use it, and any task may await it or iterate with `async for`."""

    def __init__(self, state: RequestState, client: Client) -> None:
        self._state, self._client = state, client

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._state.add.prompt.tolist()

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache. 0 until the request has ended."""
        return self._state.finished.cached_tokens if self._state.finished else 0

    def cancel(self) -> None:
        """End the request at the next step, keeping the tokens that it has. Does nothing if it has ended."""
        if not self._state.finished:
            self._client.cancel(self._state)

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end, at most `timeout` seconds. A TimeoutError leaves it running; an interrupt cancels it."""
        state, timeout = self._state, None if timeout == math.inf else timeout
        if timeout is None:
            self._client.check_may_wait(state)
        try:
            state.ended.wait(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise
        if not state.finished:
            raise TimeoutError(f"the request has not ended after {timeout} seconds")
        return _Reader(state).rest()

    def stream(self) -> Iterator[Result]:
        """The result in pieces, from its start and as they come. Leaving the loop early cancels the request.

        Text that may begin a stop string, or is part of a character, is held back.
        """
        state, news = self._state, threading.Event()
        reader = _Reader(state)
        state.listeners.append(news)
        try:
            while not reader.done:
                if piece := reader.read():
                    yield piece
                else:
                    self._client.check_may_wait(state)
                    news.wait()
                    news.clear()
        finally:
            state.listeners.remove(news)
            self.cancel()

    def __await__(self) -> Generator[Any, None, Result]:
        """The result. Cancelling the task cancels the request."""
        return self._ended().__await__()

    async def __aiter__(self) -> AsyncGenerator[Result, None]:
        """The pieces of `stream`. Cancelling the task, or leaving the loop early, cancels the request."""
        async with contextlib.aclosing(merged([self])) as pieces:
            async for _, piece in pieces:
                yield piece

    async def _ended(self) -> Result:
        state, end = self._state, LoopEvent()
        state.waiters.append(end)
        try:
            if not state.finished:
                self._check_may_await()
                await end.wait()
            return _Reader(state).rest()
        finally:
            state.waiters.remove(end)
            self.cancel()

    def _check_may_await(self) -> None:
        if any(self._client in pause for pause in _pauses.get()):
            self._client.check_may_wait(self._state)


async def merged(requests: Sequence[Request]) -> AsyncGenerator[tuple[int, Result], None]:
    """The pieces of all of them as they come, each with its request's index. Leaving early cancels them all."""
    news, readers = LoopEvent(), {index: _Reader(request._state) for index, request in enumerate(requests)}
    for request in requests:
        request._state.listeners.append(news)
    try:
        while True:
            for index, reader in readers.items():
                if piece := reader.read():
                    yield index, piece
            if not (readers := {index: reader for index, reader in readers.items() if not reader.done}):
                return
            requests[next(iter(readers))]._check_may_await()
            await news.wait()
    finally:
        for request in requests:
            request._state.listeners.remove(news)
            request.cancel()
