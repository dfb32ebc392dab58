"""The engine as the routes see it: how much it may hold, and what its errors mean in HTTP."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from warploom.engine.api import Engine
from warploom.server import metrics
from warploom.server.errors import ApiError

T = TypeVar("T")
_FIELDS = {"max_new_tokens": "max_tokens", "template_options": "chat_template_kwargs"}  # by the engine's names


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None = None
    max_requests: int = 2048  # choices that wait or run
    max_body_bytes: int = 8 << 20
    without: tuple[str, ...] = ()  # options of the generation_config to turn off


class Service:
    """Only the event loop's thread changes it."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings, self.held = engine, settings, 0
        self.codec, self.context = engine._inputs.need_codec("an answer"), engine._inputs.context
        self.turned_off = dict.fromkeys(settings.without)
        # Refuse now a generation_config for which requests would be refused. Some keys count only in sampling.
        engine._inputs.requests({"the prompt": [0]}, **self.turned_off | {"temperature": 1.0})

    def check_model(self, name: str | None) -> None:
        if name is not None and name != self.settings.name:
            raise ApiError(404, f"this server has {self.settings.name!r}, and not {name!r}", "model", "model_not_found")

    def check_alive(self) -> None:
        if why := self.engine._client.closed:
            raise ApiError(503, why)

    def failure(self, error: Exception) -> ApiError:
        return ApiError(503 if self.engine._client.closed else 500, str(error))

    @contextlib.contextmanager
    def holding(self, choices: int) -> Iterator[None]:
        most, labels = self.settings.max_requests, {"gen_ai.request.model": self.settings.name}
        if choices > most:
            raise ApiError(400, f"n for each prompt makes {choices} choices, but the limit is {most}", "n")
        if self.held + choices > most:
            raise ApiError(429, f"the queue is full: {self.held} of {most} requests wait or run", code="queue_full")
        self.held += choices
        metrics.held.add(choices, labels)
        try:
            yield
        finally:
            self.held -= choices
            metrics.held.add(-choices, labels)

    async def call(self, work: Callable[[], T]) -> T:
        """On a thread, since templates, tokenisers and grammars may take seconds."""
        try:
            return await asyncio.to_thread(work)
        except RecursionError as error:
            raise ApiError(400, "the body is nested too deeply") from error
        except (TypeError, ValueError) as error:
            raise ApiError(400, re.sub(r"\w+", lambda word: _FIELDS.get(word[0], word[0]), str(error))) from error
        except RuntimeError as error:
            raise self.failure(error) from error
