"""JSON replies, and errors in the shape of the protocol that was called."""

from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from moeray.serving.errors import RequestError
from moeray.serving.protocols import anthropic_messages, openai_shapes, wire


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(wire.encode(value), status, headers, "application/json")


def id_headers(id: str) -> list[tuple[bytes, bytes]]:
    """OpenAI's clients read the first, and Anthropic's the second."""
    return [(name, id.encode()) for name in (b"x-request-id", b"request-id")]


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))


def error_response(error: RequestError, scope: Scope) -> Response:
    protocol = anthropic_messages if route_path(scope).startswith("/v1/messages") else openai_shapes
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
    return json_response(protocol.error_body(error), error.status, headers.get(error.status))
