"""The routes of OpenAI's Responses API, which alone keeps state between requests."""

import logging
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from moeray.serving.errors import RequestError, unsupported
from moeray.serving.generation.run import Generation
from moeray.serving.http.models import Models
from moeray.serving.http.replies import json_response
from moeray.serving.protocols import responses_request, wire
from moeray.serving.protocols.responses_reply import ResponsesReply, response_of
from moeray.serving.protocols.responses_request import ResponsesBody
from moeray.serving.response_store import ResponseStore

logger = logging.getLogger(__name__)


class _Record(msgspec.Struct):
    response: wire.Json
    items: list[Any]  # the whole conversation, so that a record outlives those before it


class _ResponseAlone(msgspec.Struct):
    response: wire.Json


class ResponsesRoutes:
    def __init__(self, models: Models, store: ResponseStore) -> None:
        self._models = models
        self._store = store
        self._warned: set[str] = set()

    async def create(self, http: Request) -> Response:
        router, received = await self._models.receive(http)
        history = []
        if previous := wire.convert(received.json.get("previous_response_id") or "", str, "previous_response_id"):
            history = (await self._load(previous, "previous_response_id")).items
            received.small = False
        if isinstance(given := received.json.get("input"), list) and await self._resolve_references(given):
            received.small = False

        async def keep(body: ResponsesBody, reply: ResponsesReply) -> None:
            if body.store:
                response = reply.whole()
                items = [*history, *body.items, *response["output"]]
                await self._store.put(reply.id, wire.encode(_Record(response, items)))

        def reply_for(body: ResponsesBody, generation: Generation) -> ResponsesReply:
            for warning in set(body.warnings()) - self._warned:  # once, as an agent shows no response's warnings
                self._warned.add(warning)
                logger.warning("In a request to /v1/responses, %s. This is logged once.", warning)
            return ResponsesReply(body, generation)

        return await router.generate(received, lambda json: responses_request.read(json, history), reply_for, keep)

    async def _resolve_references(self, items: list[Any]) -> bool:
        """Puts stored output items in place of references, each at most once. Returns whether there were any."""
        outputs: dict[str, dict[str, wire.Json]] = {}
        for place, item in enumerate(items):
            if not (isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"})):
                continue
            at = f"input[{place}].id"
            id = wire.convert(item.get("id"), str, at)
            if (owner := response_of(id)) not in outputs:
                if (record := await self._store.get(owner)) is None:
                    raise _not_stored(id, at)
                response = msgspec.json.decode(record, type=_ResponseAlone).response
                outputs[owner] = {output["id"]: output for output in response["output"]}
            if id not in outputs[owner]:
                raise RequestError(f"{at} {id!r:.80} is named twice, or is no item of its response", at)
            items[place] = outputs[owner].pop(id)
        return bool(outputs)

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
