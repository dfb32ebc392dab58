"""The server's metrics, by OpenTelemetry's conventions for generative AI. Nothing is done for each token."""

import time
from collections.abc import Sequence

from opentelemetry import metrics

from warploom.engine.request import Request

_meter = metrics.get_meter("warploom")


def _seconds(name: str, meaning: str) -> metrics.Histogram:
    bounds = [round(2 ** (power / 2) / 1000, 4) for power in range(39)]  # the conventions' begin at 10 ms: too late
    return _meter.create_histogram(f"gen_ai.server.{name}", "s", meaning, explicit_bucket_boundaries_advisory=bounds)


_duration = _seconds("request.duration", "From a request's arrival to the end of its reply")
_first_token = _seconds("time_to_first_token", "From a successful request's arrival to its first token")
_later_tokens = _seconds("time_per_output_token", "A successful request's mean time for each token after its first")
_tokens = _meter.create_counter("warploom.server.tokens", "{token}", "Input, cached input and output tokens")
held = _meter.create_up_down_counter("warploom.server.active_requests", "{request}", "Choices that wait or run")


def record(model: str, operation: str, arrived: float, requests: Sequence[Request], error: str | None) -> None:
    """error: an HTTP status, or "disconnect"."""
    now = time.perf_counter()
    attributes = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "warploom", "gen_ai.request.model": model}
    _duration.record(now - arrived, attributes | ({"error.type": error} if error else {}))
    if error:
        return
    first = min(request._state.first_token_at or now for request in requests)
    _first_token.record(first - arrived, attributes)
    if later := max(len(request._state.tokens) - 1 for request in requests):
        _later_tokens.record((now - first) / later, attributes)


def count(model: str, **tokens: int) -> None:
    for kind, number in tokens.items():
        _tokens.add(number, {"gen_ai.request.model": model, "gen_ai.token.type": kind})
