"""A load generator for servers of OpenAI's API: each stream sends its next request as soon as its last has ended."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import h11
import numpy as np

from warploom.bench import Refusal, one_line
from warploom.bench.streams import Address, BadReply

PERCENTILES = (50, 90, 99)
# Each is one token in the usual vocabularies, so a prompt's length needs no tokenizer.
WORDS = (
    *("time", "year", "people", "way", "day", "man", "thing", "life", "child", "world", "school", "state", "family"),
    *("group", "country", "problem", "hand", "part", "place", "case", "week", "system", "work", "number", "night"),
)
# The last three are raised by JSON of the wrong shape.
_FAILURES = (BadReply, OSError, h11.ProtocolError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Load:
    model: str | None = None
    streams: int = 32
    requests: int = 128
    prompt_tokens: int = 128
    output_tokens: int = 128
    chat: bool = False
    schema: dict[str, Any] | None = None
    logprobs: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    disconnect: float = 0
    timeout: float = 600

    def fields(self) -> dict[str, Any]:
        """Of one request. Its prompt is never seeded, or a second run would be served from the prefix cache."""
        prompt = random_prompt(self.prompt_tokens)
        fields: dict[str, Any] = {"model": self.model, "temperature": 0}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.chat:
            fields |= {"messages": [{"role": "user", "content": prompt}], "max_completion_tokens": self.output_tokens}
            fields |= {} if self.logprobs is None else {"logprobs": True, "top_logprobs": self.logprobs}
        else:
            fields |= {"prompt": prompt, "max_tokens": self.output_tokens, "logprobs": self.logprobs}
        if self.schema is None:
            fields["ignore_eos"] = True
        else:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "load", "schema": self.schema}}
        return {name: value for name, value in (fields | self.extra).items() if value is not None}


@dataclass
class Answer:
    arrivals: list[float] = field(default_factory=list)  # of the events that held output, in seconds since sending
    seconds: float = 0  # until it finished
    usage: Counter[str] = field(default_factory=Counter)
    dropped: bool = False
    error: str | None = None

    @property
    def tokens(self) -> int:
        """An event may hold several, so they are counted only if the server gives no figure."""
        return self.usage.get("output", len(self.arrivals))

    def take(self, event: dict[str, Any], seconds: float) -> None:
        if error := event.get("error"):
            raise BadReply(f"the stream held an error: {error!s:.300}")
        if usage := event.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            counts = {"prompt": usage["prompt_tokens"], "cached": cached, "output": usage["completion_tokens"]}
            self.usage = Counter({name: int(count) for name, count in counts.items()})
        for choice in event.get("choices") or ():
            # A chat opens with its role, which a server may send before the model has run.
            output = choice.get("text") or any(v for key, v in (choice.get("delta") or {}).items() if key != "role")
            if choice.get("finish_reason"):
                self.seconds = seconds
            if output or (self.seconds and not self.arrivals):
                self.arrivals.append(seconds)


def random_prompt(tokens: int) -> str:
    return " ".join(random.choices(WORDS, k=tokens))


def _why(error: Exception, load: Load) -> str:
    if isinstance(error, TimeoutError):
        return f"no whole answer in {load.timeout:g} s"
    return one_line(error) if isinstance(error, BadReply | OSError) else f"a broken reply: {one_line(error)}"


async def _ask(address: Address, load: Load, leave_after: float | None = None) -> Answer:
    answer, route = Answer(), "chat/completions" if load.chat else "completions"
    patience = asyncio.timeout(None)
    try:
        async with asyncio.timeout(load.timeout), address.request(route, load.fields()) as exchange, patience:
            sent = time.perf_counter()
            if leave_after is not None:
                patience.reschedule(asyncio.get_running_loop().time() + leave_after)
            async for event in exchange.events():
                answer.take(event, time.perf_counter() - sent)
        return answer if answer.seconds else Answer(error="the stream ended with no finish_reason")
    except _FAILURES as error:
        return Answer(dropped=True) if patience.expired() else Answer(error=_why(error, load))


async def _first_model(address: Address, load: Load) -> str:
    try:
        async with asyncio.timeout(load.timeout), address.request("models") as exchange:
            return (await exchange.json())["data"][0]["id"]
    except _FAILURES as error:
        raise Refusal(f"cannot list the server's models: {_why(error, load)}") from error


def _milliseconds(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    found = zip(PERCENTILES, np.percentile(seconds, PERCENTILES), strict=True)
    figures = {"mean": np.mean(seconds), **{f"p{rank}": value for rank, value in found}, "max": max(seconds)}
    return {name: 1000 * float(value) for name, value in figures.items()}


def summarise(answers: Sequence[Answer], seconds: float) -> dict[str, Any]:
    """Rates and times are of the completed requests alone."""
    done = [answer for answer in answers if answer.seconds]
    times: dict[str, list[float]] = {
        "first_token": [answer.arrivals[0] for answer in done],
        "inter_token": [gap for answer in done for gap in np.diff(answer.arrivals)],
        "per_token": [(each.seconds - each.arrivals[0]) / (each.tokens - 1) for each in done if each.tokens > 1],
        "request": [answer.seconds for answer in done],
    }
    output_tokens = sum(answer.tokens for answer in done)
    return {
        "seconds": seconds,
        "completed": len(done),
        "disconnected": sum(answer.dropped for answer in answers),
        "errors": dict(Counter(answer.error for answer in answers if answer.error).most_common()),
        "without_usage": sum(not answer.usage for answer in done),
        "prompt_tokens": sum(answer.usage["prompt"] for answer in done),
        "cached_tokens": sum(answer.usage["cached"] for answer in done),
        "output_tokens": output_tokens,
        "requests_per_second": len(done) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "milliseconds": {name: _milliseconds(values) for name, values in times.items()},
    }


async def _measure(address: Address, load: Load) -> dict[str, Any]:
    load = replace(load, model=load.model or await _first_model(address, load))
    latest = await _ask(address, load)
    if latest.error:
        raise Refusal(f"the warm-up request failed: {latest.error}")
    answers: list[Answer] = []

    async def stream(turns: Iterator[int]) -> None:
        nonlocal latest
        for _ in turns:
            # At a time and not at a token, so that some leave while they wait in the queue, or are being prefilled.
            leave_after = random.uniform(0, latest.seconds) if random.random() < load.disconnect else None
            answers.append(answer := await _ask(address, load, leave_after))
            if answer.seconds and leave_after is None:
                latest = answer

    turns, streams = iter(range(load.requests)), min(load.streams, load.requests)
    start, busy_before = time.perf_counter(), time.thread_time()
    await asyncio.gather(*(stream(turns) for _ in range(streams)))
    seconds, busy = time.perf_counter() - start, time.thread_time() - busy_before
    return {"model": load.model, "streams": streams, **summarise(answers, seconds), "client_busy": busy / seconds}


def measure(url: str, load: Load, api_key: str | None = None) -> dict[str, Any]:
    return asyncio.run(_measure(Address(url, api_key), load))
