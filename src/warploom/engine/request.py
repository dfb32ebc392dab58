"""A request on its caller's side: its text, its stop strings, and waiting for it."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from warploom.engine.messages import Add, Finished
from warploom.engine.text import Codec, StopWatcher, StreamedText, before_stop


@dataclass(frozen=True)
class Result:
    """A request's new tokens, or in a stream the next of them."""

    token_ids: list[int]  # including the one that ended the request
    text: str | None  # what they add to the prompt's, without special tokens, up to any stop; None with no tokenizer
    finish_reason: str | None  # "stop", "length" or "cancelled"; None until a stream's last piece


class RequestState:
    """Once it is submitted, only the client's thread changes it."""

    def __init__(self, add: Add, codec: Codec | None, stops: tuple[str, ...]) -> None:
        self.add, self.codec, self.stops = add, codec, stops
        self.watcher = StopWatcher(codec, add.prompt, stops) if codec and stops else None
        self.tokens: list[int] = []
        self.stopped = False  # by a string
        self.finished: Finished | None = None
        self.cause: BaseException | None = None  # of a failure of the whole engine
        self.ended = threading.Event()
        self.listeners: list[threading.Event] = []  # one for each stream; nobody else is woken for a token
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
        self._wake()

    def _wake(self) -> None:
        for listener in tuple(self.listeners):
            listener.set()


class Client(Protocol):
    """What a request needs of whoever drives the core."""

    def cancel(self, *requests: RequestState) -> None: ...
    def check_may_wait(self, request: RequestState) -> None: ...


class Request:
    """What `Engine.submit` returns. Any thread may use it."""

    def __init__(self, state: RequestState, client: Client) -> None:
        self._state, self._client = state, client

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
        if state.finished.error:
            raise RuntimeError(state.finished.error) from state.cause
        text = before_stop(state.codec.answer(state.add.prompt, state.tokens), state.stops) if state.codec else None
        return Result(state.tokens.copy(), text, state.finished.reason)

    def stream(self) -> Iterator[Result]:
        """The result in pieces, from its start and as they come. Leaving the loop early cancels the request.

        Text that may begin a stop string, or is part of a character, is held back.
        """
        state, news = self._state, threading.Event()
        text = state.codec and StreamedText(state.codec, state.add.prompt, state.stops)
        tokens = characters = 0
        state.listeners.append(news)
        try:
            while not state.finished:
                if new := state.tokens[tokens:]:
                    piece = Result(new, text.add(new) if text else None, None)
                    tokens, characters = tokens + len(new), characters + len(piece.text or "")
                    yield piece
                else:
                    self._client.check_may_wait(state)
                    news.wait()
                    news.clear()
            whole = self.result()
            yield Result(whole.token_ids[tokens:], whole.text and whole.text[characters:], whole.finish_reason)
        finally:
            state.listeners.remove(news)
            self.cancel()
