"""A generation from its admission to its last byte, whole or as server-sent events."""

import asyncio
import contextlib
import dataclasses
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from warploom.engine.request import Request, Result, merged
from warploom.server import metrics
from warploom.server.bodies import MOST_ENTRIES, Chat, Completion, Object
from warploom.server.choices import ChatChoice, Choice, TextChoice
from warploom.server.errors import ApiError, json_response, to_json
from warploom.server.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]


def _event(content: Object) -> bytes:
    return f"data: {to_json(content)}\n\n".encode()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Reply(Response):
    """All the work is in the response, so that one `finally` ends the requests however the exchange ends."""

    def __init__(self, service: Service, body: Chat | Completion) -> None:
        super().__init__()
        self.service, self.asked, self.arrived = service, body, time.perf_counter()
        self.kind = ChatChoice if isinstance(body, Chat) else TextChoice
        self.prompts: list[Any] = [body.messages] if isinstance(body, Chat) else body.prompts
        self.requests: list[Request] = []
        self.choices: list[Choice] = []
        self.prompt_tokens = self.completion_tokens = 0  # a prompt counts once, however many choices it has
        self.error: str | None = None  # for the metrics
        self.head = {
            "id": f"{self.kind.prefix}-{uuid.uuid4().hex}",
            "object": self.kind.chunk if body.stream else self.kind.whole,
            "created": int(time.time()),
            "model": service.settings.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, name = self.service, self.service.settings.name
        try:
            service.check_model(self.asked.model)
            with service.holding(len(self.prompts) * self.asked.n):
                await service.call(self._start)
                answer = asyncio.create_task((self._stream if self.asked.stream else self._whole)(scope, receive, send))
                watch = asyncio.create_task(_disconnect(receive))
                try:
                    await asyncio.wait((answer, watch), return_when=asyncio.FIRST_COMPLETED)
                    if answer.done():
                        answer.result()
                    else:
                        self.error = "disconnect"
                finally:
                    answer.cancel()
                    watch.cancel()
        except BaseException as error:
            self.error = str(error.status_code if isinstance(error, ApiError) else 500)
            raise
        finally:
            for request in self.requests:
                request.cancel()
            metrics.record(name, self.kind.operation, self.arrived, self.requests, self.error)
            output = sum(len(request._state.tokens) for request in self.requests)  # sent or not
            metrics.count(name, input=self.prompt_tokens, cached=self._cached_tokens(), output=output)

    def _start(self) -> None:
        body, engine, codec = self.asked, self.service.engine, self.service.codec
        if (entries := body.n * body.entries(self.service.context)) > MOST_ENTRIES:
            what = f"{entries} logprobs or echoed tokens, but the limit is {MOST_ENTRIES}"
            raise ApiError(400, f"the reply could hold {what}: lower max_tokens, n or the number of logprobs")
        options = self.service.turned_off | body.options()
        if isinstance(body, Chat):
            self.requests = engine._start_chat([body.turns()], **options)
            self.choices = [ChatChoice(codec, index, body.stream) for index in range(body.n)]
        else:
            self.requests = engine._start(self.prompts, **options)
            for index, request in enumerate(self.requests):
                given = self.prompts[index // body.n]
                self.choices.append(TextChoice(codec, index, body, given, request._state.add.prompt))
        self.prompt_tokens = sum(len(request._state.add.prompt) for request in self.requests[:: body.n])

    def _cached_tokens(self) -> int:
        return sum(request.cached_tokens for request in self.requests[:: self.asked.n])

    def _usage(self, final: bool = True) -> Object:
        prompt, answer = self.prompt_tokens, self.completion_tokens
        usage: Object = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        return usage | {"prompt_tokens_details": {"cached_tokens": self._cached_tokens()}} if final else usage

    def _render(self, index: int, result: Result) -> Object | None:
        if result.finish_reason == "cancelled":  # and not by us, who would have stopped listening
            raise RuntimeError("the engine closed while it held this request")
        if self.asked.max_tokens == 0:  # the engine makes at least one
            reason = result.finish_reason and "length"
            result = dataclasses.replace(result, token_ids=[], text="", logprobs=[], finish_reason=reason)
        self.completion_tokens += len(result.token_ids)
        return self.choices[index].render(result)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        def respond() -> Response:
            choices = [self._render(index, result) for index, result in enumerate(results)]
            return json_response(self.head | {"choices": choices, "usage": self._usage()})

        try:
            results = await asyncio.gather(*self.requests)
            response = await asyncio.to_thread(respond)  # logprobs may run to megabytes
        except RuntimeError as error:
            raise self.service.failure(error) from error
        await response(scope, receive, send)

    async def _events(self) -> AsyncGenerator[bytes, None]:
        options = self.asked.stream_options
        head = self.head | {"usage": None} if options.include_usage else self.head
        unopened = {choice.index: choice.opening() for choice in self.choices if isinstance(choice, ChatChoice)}

        def chunk(index: int, piece: Result) -> bytes:
            choices = filter(None, (unopened.pop(index, None), self._render(index, piece)))
            usage = {"usage": self._usage(final=False)} if options.continuous_usage_stats else {}
            return b"".join(_event({**head, "choices": [choice], **usage}) for choice in choices)

        try:
            async with contextlib.aclosing(merged(self.requests)) as pieces:
                async for index, piece in pieces:
                    long = piece.prompt_logprobs
                    if event := await asyncio.to_thread(chunk, index, piece) if long else chunk(index, piece):
                        yield event
        except RuntimeError as error:  # the status has gone, so it can only be an event
            failure = self.service.failure(error)
            self.error = str(failure.status_code)
            yield _event(failure.body)
            return
        if options.include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async with contextlib.aclosing(self._events()) as events:
            async for event in events:
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
