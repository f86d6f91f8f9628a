"""The router's routes, as an ASGI app that runs under Ray Serve or under plain uvicorn."""

import time

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.client import EngineClient
from moeray.config import EngineConfig
from moeray.serving.errors import RequestError
from moeray.serving.generation.model import ServedModel
from moeray.serving.http.guards import ApiKeyGuard
from moeray.serving.http.replies import json_response
from moeray.serving.http.responses_routes import ResponsesRoutes
from moeray.serving.http.router import Router
from moeray.serving.protocols import anthropic_messages, openai_chat, openai_completions, tokenize
from moeray.serving.protocols.wire import Json
from moeray.serving.response_store import MemoryStore, ResponseStore
from moeray.serving.settings import ServerSettings


def create_app(
    config: EngineConfig, settings: ServerSettings, engine: EngineClient, store: ResponseStore | None = None
) -> FastAPI:
    """Raises `StartupError` for a tokenizer, template or setting that cannot work. Replicas share a `store`."""
    router = Router(ServedModel(config, settings), settings, engine)
    routes, responses = Routes(router), ResponsesRoutes(router, store or MemoryStore())

    async def refuse(http: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = RequestError(f"{error.detail}: {http.method} {http.url.path:.200}", status=error.status_code)
        assert isinstance(error, RequestError)
        return router.refuse(error, http.scope)

    app = FastAPI(title="moeray", openapi_url=None, exception_handlers={RequestError: refuse, HTTPException: refuse})
    for method, path, handler in [
        ("POST", "/v1/chat/completions", routes.chat),
        ("POST", "/v1/completions", routes.completions),
        ("POST", "/v1/responses", responses.create),
        ("GET", "/v1/responses/{id}", responses.get),
        ("DELETE", "/v1/responses/{id}", responses.delete),
        ("POST", "/v1/messages", routes.messages),
        ("POST", "/v1/messages/count_tokens", routes.count_tokens),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("GET", "/health", routes.health),
        ("GET", "/metrics", routes.metrics),
    ]:
        app.add_route(path, handler, [method])
    if settings.api_key:
        app.add_middleware(ApiKeyGuard, key=settings.api_key, refuse=router.refuse)
    if settings.allowed_origins:  # outermost, as a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


class Routes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started_at = int(time.time())

    async def chat(self, http: Request) -> Response:
        received = await self._router.receive(http)
        return await self._router.generate(received, openai_chat.read, openai_chat.ChatReply)

    async def completions(self, http: Request) -> Response:
        received = await self._router.receive(http)
        return await self._router.generate(received, openai_completions.read, openai_completions.CompletionReply)

    async def messages(self, http: Request) -> Response:
        received = await self._router.receive(http)
        return await self._router.generate(received, anthropic_messages.read, anthropic_messages.MessagesReply)

    async def count_tokens(self, http: Request) -> Response:
        def count(json: Json) -> int:
            model = self._router.model
            return len(tokenize.encode_limited(model, model.render(anthropic_messages.read_chat(json)), False))

        received = await self._router.receive(http)
        return json_response({"input_tokens": await received.compute(count, received.json)})

    async def tokenize(self, http: Request) -> Response:
        router, received = self._router, await self._router.receive(http)
        result = await received.compute(tokenize.tokenize, received.json, router.model, router.engine.capacity)
        return json_response(result)

    async def detokenize(self, http: Request) -> Response:
        router, received = self._router, await self._router.receive(http)
        result = await received.compute(tokenize.detokenize, received.json, router.model, router.engine.capacity)
        return json_response(result)

    async def models(self, http: Request) -> Response:
        name = self._router.model.name
        return json_response(
            {"object": "list", "data": [self._card()], "has_more": False, "first_id": name, "last_id": name}
        )

    async def model(self, http: Request) -> Response:
        self._router.check_model(http.path_params["name"])
        return json_response(self._card())

    def _card(self) -> Json:
        """One object that both OpenAI's and Anthropic's clients can read."""
        name, capacity = self._router.model.name, self._router.engine.capacity
        created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started_at))
        openai = {"id": name, "object": "model", "created": self._started_at, "owned_by": "moeray"}
        anthropic = {"type": "model", "display_name": name, "created_at": created_at}
        return openai | anthropic | {"max_model_len": capacity.max_model_len, "vocab_size": capacity.vocab_size}

    async def health(self, http: Request) -> Response:
        ready = self._router.engine.ready
        return json_response({"status": "ready" if ready else "unavailable"}, 200 if ready else 503)

    async def metrics(self, http: Request) -> Response:
        return Response(self._router.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
