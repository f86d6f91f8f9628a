"""What a request passes before it is read: the API key and the limit on its size."""

import hmac
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from moeray.serving.errors import RequestError
from moeray.serving.http.replies import route_path

OPEN_PATHS = ("/health", "/metrics")


class ApiKeyGuard:
    """Guards every path but the open ones, so that a new route needs no care."""

    def __init__(self, app: ASGIApp, key: str, refuse: Callable[[RequestError, Scope], Response]) -> None:
        self._app = app
        self._key = (key.strip() or key).encode()  # a file's last newline is no part of it; an empty key lets all in
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or route_path(scope) in OPEN_PATHS or self._has_key(scope):
            return await self._app(scope, receive, send)
        error = RequestError(
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
            status=401,
            code="invalid_api_key",
        )
        await self._refuse(error, scope)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return any(hmac.compare_digest(key, self._key) for key in offered)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = RequestError(f"the body is larger than the limit of {limit} bytes (--max-body-bytes)", status=413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise RequestError("the client left before it had sent the body") from None
    return bytes(body)
