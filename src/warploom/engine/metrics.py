"""What the engine tells OpenTelemetry. Nothing is done for each token or step, and with no SDK every call is empty."""

import itertools
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple, Self

from opentelemetry import metrics, trace

from warploom.engine.messages import Finished
from warploom.engine.request import RequestState
from warploom.engine.scheduler import Scheduler

_meter = metrics.get_meter("warploom")
_tracer = trace.get_tracer("warploom")
_serials = itertools.count()
_monitors: "weakref.WeakValueDictionary[int, Monitor]" = weakref.WeakValueDictionary()


class Load(NamedTuple):
    """What the gauges show of a core."""

    queue_length: int = 0
    cache_use: float = 0.0

    @classmethod
    def of(cls, scheduler: Scheduler) -> Self:
        return cls(len(scheduler.waiting), scheduler.cache.usage())


def _seconds(name: str, meaning: str) -> metrics.Histogram:
    bounds = [2**power / 4000 for power in range(20)]  # the default ones suit milliseconds
    return _meter.create_histogram(f"warploom.engine.{name}", "s", meaning, explicit_bucket_boundaries_advisory=bounds)


def _gauge(name: str, unit: str, meaning: str) -> None:
    def observe(_: metrics.CallbackOptions) -> list[metrics.Observation]:
        monitors = filter(None, (reference() for reference in _monitors.valuerefs()))
        return [metrics.Observation(getattr(monitor.load(), name), monitor.attributes) for monitor in monitors]

    _meter.create_observable_gauge(f"warploom.engine.{name}", [observe], unit, meaning)


_first_token = _seconds("time_to_first_token", "From a request's submission to its first token")
_later_tokens = _seconds("time_per_token", "A request's mean time for each token after its first")
_preemptions = _meter.create_counter("warploom.engine.preemptions", "{preemption}", "Requests that gave up their pages")
_gauge("queue_length", "{request}", "Requests that wait to run")
_gauge("cache_use", "1", "The share of the cache that requests hold")


class Monitor:
    def __init__(self, model_name: str, load: Callable[[], Load]) -> None:
        serial = next(_serials)
        self.attributes: dict[str, str | int] = {"gen_ai.request.model": model_name, "warploom.engine.id": serial}
        self.load, _monitors[serial] = load, self

    def submitted(self, request: RequestState) -> None:
        """On the caller's thread, whose current span is the parent."""
        attributes = {**self.attributes, "gen_ai.usage.input_tokens": len(request.add.prompt)}
        request.span = _tracer.start_span("warploom.engine.request", attributes=attributes)
        request.submitted_at = time.perf_counter()

    def first_token(self, request: RequestState) -> None:
        request.first_token_at = time.perf_counter()
        _first_token.record(request.first_token_at - request.submitted_at, self.attributes)

    def preempted(self, count: int) -> None:
        _preemptions.add(count, self.attributes)

    def ended(self, request: RequestState, finished: Finished) -> None:
        span, tokens = request.span, len(request.tokens)
        if tokens > 1:
            _later_tokens.record((time.perf_counter() - request.first_token_at) / (tokens - 1), self.attributes)
        if span.is_recording():
            span.set_attribute("gen_ai.usage.output_tokens", tokens)
            span.set_attribute("gen_ai.response.finish_reasons", [finished.reason])
            span.set_attribute("warploom.engine.reused_tokens", finished.reused_tokens)
            span.set_attribute("warploom.engine.preemptions", finished.preemptions)
            if finished.error:
                span.set_status(trace.StatusCode.ERROR, finished.error)
        span.end()
