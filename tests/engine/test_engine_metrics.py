"""What an OpenTelemetry SDK hears, when it is set up after the engine's import."""

from engine_helpers import Gate, engine_for, prompts_of, tiny
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


def test_metrics_and_a_span_for_each_request():
    engine, reader, exporter = engine_for(tiny(), pages=4, max_batch=2), InMemoryMetricReader(), InMemorySpanExporter()
    tracers = TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    metrics.set_meter_provider(MeterProvider([reader]))
    trace.set_tracer_provider(tracers)

    def read():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = [(metric.name, point) for metric in scope.metrics for point in metric.data.data_points]
        ours = engine._client.monitor.attributes
        return {name.removeprefix("warploom.engine."): point for name, point in points if point.attributes == ours}

    gate = Gate(engine)
    with engine, trace.get_tracer("test").start_as_current_span("caller") as caller:
        requests = [engine.submit(prompt, 40) for prompt in prompts_of(5, 6, 7)]
        gate.hold_after(3)
        during = read()
        gate.open()
        for request in requests:
            request.result()
        after = read()
    spans = [span for span in exporter.get_finished_spans() if span.name == "warploom.engine.request"]

    assert (during["queue_length"].value, during["cache_use"].value) == (1, 0.5)
    assert (after["queue_length"].value, after["cache_use"].value) == (0, 0)
    assert after["time_to_first_token"].count == after["time_per_token"].count == 3
    assert after["preemptions"].value == sum(span.attributes["warploom.engine.preemptions"] for span in spans) > 0
    assert [span.attributes["gen_ai.usage.input_tokens"] for span in spans] == [5, 6, 7]
    for span in spans:
        assert span.parent.span_id == caller.get_span_context().span_id
        assert span.attributes["gen_ai.usage.output_tokens"] == 40
        assert span.attributes["gen_ai.response.finish_reasons"] == ("length",)
