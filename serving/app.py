"""The router's routes, as an ASGI app that runs under Ray Serve or under plain uvicorn."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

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
from moeray.serving.http.accounting import Accounts, refuse
from moeray.serving.http.guards import ApiKeyGuard
from moeray.serving.http.models import Models
from moeray.serving.http.replies import json_response, route_path
from moeray.serving.http.responses_routes import ResponsesRoutes
from moeray.serving.http.router import Router
from moeray.serving.monitoring.figures import Page
from moeray.serving.protocols import anthropic_messages, openai_chat, openai_completions, tokenize
from moeray.serving.protocols.wire import Json
from moeray.serving.response_store import MemoryStore, ResponseStore
from moeray.serving.settings import ServerSettings


def create_models_app(
    models: list[tuple[EngineConfig, ServerSettings, EngineClient]], store: ResponseStore | None = None
) -> FastAPI:
    """Raises `StartupError` for a tokenizer, template or setting that cannot work. Replicas share a `store`.

    The key, the origins, the body's limit, logs and traces are the endpoint's: the first model's settings have them.
    """
    routers = [Router(ServedModel(config, settings), settings, engine) for config, settings, engine in models]
    served, settings = Models(routers), routers[0].settings
    routes, responses = Routes(served), ResponsesRoutes(served, store or MemoryStore())
    accounts = Accounts(settings, routers[0].metrics)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tallying = [asyncio.create_task(router.metrics.keep_tallying()) for router in routers]
        yield
        for task in tallying:
            task.cancel()
        await asyncio.gather(accounts.close(), *(router.metrics.tally() for router in routers))

    app = FastAPI(title="moeray", openapi_url=None, lifespan=lifespan)
    for refused in (RequestError, HTTPException):
        app.add_exception_handler(refused, _refuse)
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
        app.add_middleware(ApiKeyGuard, key=settings.api_key, refuse=refuse)
    app.add_middleware(accounts.around)
    if settings.allowed_origins:  # outermost, as a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        advice = _advise_route(http) if error.status_code == 404 else ""
        error = RequestError(f"{error.detail}: {http.method} {http.url.path:.200}{advice}", status=error.status_code)
    assert isinstance(error, RequestError)
    return refuse(error, http.scope)


def _advise_route(http: Request) -> str:
    """OpenAI's clients want /v1 in their base URL, and Anthropic's add it themselves."""
    path, known = route_path(http.scope), list(dict.fromkeys(route.path_format for route in http.app.routes))
    if f"/v1{path}" in known:
        return "; add /v1 to the client's base URL"
    if path.removeprefix("/v1") in known:
        return "; leave /v1 out of the client's base URL"
    return f"; the routes are {', '.join(known)}"


class Routes:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._started_at = int(time.time())

    async def chat(self, http: Request) -> Response:
        router, received = await self._models.receive(http)
        return await router.generate(received, openai_chat.read, openai_chat.ChatReply)

    async def completions(self, http: Request) -> Response:
        router, received = await self._models.receive(http)
        return await router.generate(received, openai_completions.read, openai_completions.CompletionReply)

    async def messages(self, http: Request) -> Response:
        router, received = await self._models.receive(http)
        return await router.generate(received, anthropic_messages.read, anthropic_messages.MessagesReply)

    async def count_tokens(self, http: Request) -> Response:
        router, received = await self._models.receive(http)
        chat = await received.compute(anthropic_messages.read_chat, received.json)
        await router.load_media(received, chat.attachments)
        tokens = await received.compute(tokenize.encode_limited, router.model, chat, False)
        return json_response({"input_tokens": len(tokens)})

    async def tokenize(self, http: Request) -> Response:
        router, received = await self._models.receive(http)
        body, prompt = await received.compute(tokenize.read, received.json)
        await router.load_media(received, [] if isinstance(prompt, str) else prompt.attachments)
        result = await received.compute(tokenize.tokenize, body, prompt, router.model, router.engine.capacity)
        return json_response(result)

    async def detokenize(self, http: Request) -> Response:
        router, received = await self._models.receive(http)
        result = await received.compute(tokenize.detokenize, received.json, router.model, router.engine.capacity)
        return json_response(result)

    async def models(self, http: Request) -> Response:
        cards = [self._card(router) for router in self._models.routers]
        return json_response(
            {"object": "list", "data": cards, "has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        )

    async def model(self, http: Request) -> Response:
        return json_response(self._card(self._models.find(http.path_params["name"])))

    def _card(self, router: Router) -> Json:
        """One object that both OpenAI's and Anthropic's clients can read."""
        name, capacity = router.model.name, router.engine.capacity
        created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started_at))
        openai = {"id": name, "object": "model", "created": self._started_at, "owned_by": "moeray"}
        anthropic = {"type": "model", "display_name": name, "created_at": created_at}
        return openai | anthropic | {"max_model_len": capacity.max_model_len, "vocab_size": capacity.vocab_size}

    async def health(self, http: Request) -> Response:
        states = {each.model.name: "ready" if each.engine.ready else "unavailable" for each in self._models.routers}
        ready = "ready" in states.values()
        return json_response({"status": "ready" if ready else "unavailable", "models": states}, 200 if ready else 503)

    async def metrics(self, http: Request) -> Response:
        turn_for = str(http.scope.get("server")) if http.query_params.get("once") == "true" else None
        families = await asyncio.gather(*(router.metrics.scrape(turn_for) for router in self._models.routers))
        return Response(Page(itertools.chain(*families)).text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
