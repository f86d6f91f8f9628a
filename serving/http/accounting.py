"""Makes one record of each request when it ends, however it ends, for the metrics, the logs and the traces."""

import asyncio
import contextlib
import logging
import os
import time
from dataclasses import dataclass, field

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from moeray.serving.errors import RequestError
from moeray.serving.http.delivery import Delivery
from moeray.serving.http.guards import OPEN_PATHS
from moeray.serving.http.replies import error_response, id_headers, route_path
from moeray.serving.monitoring import logs
from moeray.serving.monitoring.metrics import Metrics
from moeray.serving.monitoring.request_log import RequestLog
from moeray.serving.protocols.openai_shapes import new_id
from moeray.serving.protocols.wire import Json
from moeray.serving.settings import ServerSettings

logger = logging.getLogger(__name__)

LAST_SPANS_SECONDS = 3  # at shutdown; a collector that is away would be retried for far longer
_QUOTED_CHARS = 200  # of a path or header, which the client chose


@dataclass
class Visit:
    """What the routes note of a request on its way."""

    metrics: Metrics  # the first model's, until the request is known to be another's
    arrived_at: float = field(default_factory=time.monotonic)
    id: str = field(default_factory=lambda: new_id("req_"))
    model: str | None = None
    delivery: Delivery | None = None
    error: RequestError | None = None
    holdings: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # given back however it ends

    def deliver(self, delivery: Delivery) -> None:
        self.delivery, self.id = delivery, delivery.reply.id
        logs.request_id.set(self.id)


def visit_of(scope: Scope) -> Visit:
    return scope["moeray.visit"]


def refuse(error: RequestError, scope: Scope) -> Response:
    visit, response = visit_of(scope), error_response(error, scope)
    visit.error = error
    response.raw_headers += id_headers(visit.id)
    return response


class Accounts:
    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._metrics = metrics
        self._with_text = settings.request_log_text
        self._file = RequestLog(settings.request_log) if settings.request_log else None
        self._as_json = settings.log_format == "json"
        if self._as_json:
            logs.log_as_json()
        self._traces = None
        if settings.otlp_traces_endpoint or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT"):
            from moeray.serving.monitoring.traces import Traces

            self._traces = Traces(settings.otlp_traces_endpoint)

    def around(self, app: ASGIApp) -> ASGIApp:
        """As middleware. It leaves `send` alone, so it is not on a token's path."""

        async def accounted(scope: Scope, receive: Receive, send: Send) -> None:
            visit = scope["moeray.visit"] = Visit(self._metrics)
            if scope["type"] != "http" or route_path(scope) in OPEN_PATHS:
                return await app(scope, receive, send)
            logs.request_id.set(visit.id)
            try:
                await app(scope, receive, send)
            except Exception as error:
                visit.error = RequestError(repr(error), status=500)
                raise
            finally:
                visit.holdings.close()
                self._account(visit, scope)

        return accounted

    async def close(self) -> None:
        if self._traces:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(self._traces.close), LAST_SPANS_SECONDS)

    def _account(self, visit: Visit, scope: Scope) -> None:
        delivery = visit.delivery
        error = visit.error or (delivery.error if delivery else None)
        if error:
            outcome = "failed" if delivery or error.status == 500 else "refused"
            # A grammar that fails in the engine is the request's fault, and should wake nobody.
            visit.metrics.count_error("failed" if error.status == 500 and not visit.error else str(error.status))
        elif delivery and not delivery.done:
            visit.metrics.count_error(outcome := "cancelled")
        else:
            outcome = "done"
        if self._traces or self._as_json or self._file:
            self._write(visit, scope, outcome, error)

    def _write(self, visit: Visit, scope: Scope, outcome: str, error: RequestError | None) -> None:
        headers, seconds = Headers(scope=scope), time.monotonic() - visit.arrived_at
        record: Json = {
            "request_id": visit.id,
            "method": scope["method"],
            "route": route_path(scope)[:_QUOTED_CHARS],
            "model": visit.model,
            "outcome": outcome,
            "status": error.status if error else 200,
            "seconds": seconds,
        }
        if error and error.param:
            record["param"] = error.param
        if given := headers.get("x-request-id"):
            record["caller_request_id"] = given[:_QUOTED_CHARS]
        if visit.delivery:
            record |= _figures_of(visit.delivery)
        if self._traces:
            began_ns = time.time_ns() - int(seconds * 1e9)
            record["trace_id"] = self._traces.add(_span_name(scope), headers, began_ns, record)
        if self._as_json:
            level = logging.ERROR if record["status"] == 500 else logging.INFO
            logger.log(level, "request %s", outcome, extra={"fields": record})
        if self._file:
            self._file.write(record | (_text_of(visit.delivery, error) if self._with_text else {}))


def _span_name(scope: Scope) -> str:
    """One of few, whatever the client asked for."""
    path = route_path(scope)
    for name, value in scope.get("path_params", {}).items():  # a route has one at most, at its end
        path = f"{path.removesuffix(value)}{{{name}}}"
    return f"{scope['method']} {path}" if "endpoint" in scope else "HTTP"


def _figures_of(delivery: Delivery) -> Json:
    return {
        "finish_reasons": [choice.finish for choice in delivery.generation.choices if choice.finish],
        **{f"{name}_tokens": count for name, count in delivery.generation.usage()._asdict().items()},
        "queue_seconds": delivery.queue_seconds,
        "first_token_seconds": delivery.first_token_seconds,
    }


def _text_of(delivery: Delivery | None, error: RequestError | None) -> Json:
    text: Json = {"message": str(error)} if error else {}  # which can quote the request
    if delivery:
        choices = delivery.generation.choices
        text["prompts"] = msgspec.to_builtins(choices[0].prompt.request.prompts, enc_hook=str)  # media by name
        text["replies"] = [[{"kind": b.kind, "name": b.name, "text": b.text} for b in c.blocks()] for c in choices]
    return text
