"""The routes of OpenAI's Responses API, which alone keeps state between requests."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from moeray.serving.errors import RequestError, unsupported
from moeray.serving.http.replies import json_response
from moeray.serving.http.router import Router
from moeray.serving.protocols import responses_request, wire
from moeray.serving.protocols.responses_reply import ResponsesReply
from moeray.serving.protocols.responses_request import ResponsesBody
from moeray.serving.response_store import ResponseStore


class _Record(msgspec.Struct):
    response: wire.Json
    items: list[Any]  # the whole conversation, so that a record outlives those before it


class ResponsesRoutes:
    def __init__(self, router: Router, store: ResponseStore) -> None:
        self._router = router
        self._store = store

    async def create(self, http: Request) -> Response:
        received = await self._router.receive(http)
        history = []
        if previous := wire.convert(received.json.get("previous_response_id") or "", str, "previous_response_id"):
            history = (await self._load(previous, "previous_response_id")).items
            received.small = False

        async def keep(body: ResponsesBody, reply: ResponsesReply) -> None:
            if body.store:
                response = reply.whole()
                items = [*history, *body.items, *response["output"]]
                await self._store.put(reply.id, wire.encode(_Record(response, items)))

        return await self._router.generate(
            received, lambda json: responses_request.read(json, history), ResponsesReply, keep
        )

    async def get(self, http: Request) -> Response:
        if http.query_params.get("stream") == "true":
            raise unsupported("stream", "a stored response is sent whole")
        return json_response((await self._load(http.path_params["id"], "response_id")).response)

    async def delete(self, http: Request) -> Response:
        id = http.path_params["id"]
        if not await self._store.delete(id):
            raise _not_stored(id, "response_id")
        return json_response({"id": id, "object": "response", "deleted": True})

    async def _load(self, id: str, param: str) -> _Record:
        if (record := await self._store.get(id)) is None:
            raise _not_stored(id, param)
        return msgspec.json.decode(record, type=_Record)


def _not_stored(id: str, param: str) -> RequestError:
    message = f"{param} {id!r:.80} is not stored: it was deleted, made with store=false, or pushed out by newer ones"
    return RequestError(message, param, status=404)
