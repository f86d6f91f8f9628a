"""An OpenTelemetry span for each request. Imported only where there is a collector to send them to."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# A span's attributes, by the field of the request's record that has the value.
_ATTRIBUTES = {
    "method": "http.request.method",
    "route": "url.path",
    "status": "http.response.status_code",
    "request_id": "gen_ai.response.id",
    "model": "gen_ai.response.model",
    "finish_reasons": "gen_ai.response.finish_reasons",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "first_token_seconds": "gen_ai.response.time_to_first_chunk",
    "queue_seconds": "moeray.queue_seconds",
    "outcome": "moeray.outcome",
}


class Traces:
    """A span is made when its request has ended, so tokens cost nothing. A thread sends them, or drops them."""

    def __init__(self, endpoint: str | None) -> None:
        resource = Resource.create({"service.name": "moeray"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("moeray")

    def add(self, name: str, headers: Mapping[str, str], began_ns: int, record: dict[str, Any]) -> str:
        """Returns the trace's id."""
        attributes = {key: record[field] for field, key in _ATTRIBUTES.items() if record.get(field) is not None}
        caller = TraceContextTextMapPropagator().extract(headers)
        span = self._tracer.start_span(name, caller, trace.SpanKind.SERVER, attributes, start_time=began_ns)
        if record["status"] >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end()
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()


def _exporter(endpoint: str | None) -> SpanExporter:
    """With no `endpoint`, an exporter finds it in OpenTelemetry's variables."""
    url = urlsplit(endpoint or "")
    protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    if url.scheme == "grpc" or protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc(f"http://{url.netloc}" if url.scheme == "grpc" else endpoint)

    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

    return OverHttp(endpoint and url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl())
