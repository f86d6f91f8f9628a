"""The path of a request to one model: check it, run it, and deliver it."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moeray.cluster.client import EngineClient
from moeray.serving.errors import RequestError
from moeray.serving.generation.compile_ahead import compile_ahead
from moeray.serving.generation.model import PreparedPrompt, ServedModel
from moeray.serving.generation.request import Request
from moeray.serving.generation.run import Generation
from moeray.serving.http.accounting import visit_of
from moeray.serving.http.delivery import Delivery, until_disconnect
from moeray.serving.media.attachment import Attachment
from moeray.serving.media.room import MediaRoom
from moeray.serving.monitoring.metrics import Metrics
from moeray.serving.protocols import wire
from moeray.serving.protocols.fields import GenerationFields
from moeray.serving.protocols.wire import Json
from moeray.serving.settings import ServerSettings

T = TypeVar("T")
Body = TypeVar("Body", bound=GenerationFields)
AnyReply = TypeVar("AnyReply", bound=wire.Reply)

_INLINE_BYTES = 2048  # about half a millisecond of tokenising; more goes to a thread, to keep streams smooth


class Received:
    """A request's body, and its connection."""

    def __init__(self, body: bytes, scope: Scope, receive: Receive) -> None:
        self.visit, self._receive = visit_of(scope), receive
        self.small = len(body) <= _INLINE_BYTES
        self.json: Json = {}

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs work that grows with the body."""
        return function(*arguments) if self.small else await asyncio.to_thread(function, *arguments)

    async def unless_left(self, work: Awaitable[None]) -> None:
        """Gives up the work if the client leaves."""
        working, leaving = asyncio.ensure_future(work), asyncio.create_task(until_disconnect(self._receive))
        try:
            await asyncio.wait([working, leaving], return_when="FIRST_COMPLETED")
            if not working.done():
                raise RequestError("the client left before its request had started")
            working.result()
        finally:
            working.cancel()
            leaving.cancel()


class _Deferred(Response):
    """Starts its work only when it is sent, so that nothing can come between the start and the clean-up."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


class Router:
    def __init__(self, model: ServedModel, settings: ServerSettings, engine: EngineClient) -> None:
        self.model = model
        self.engine = engine
        self.metrics = Metrics(engine, model.name)
        self.settings = settings
        self._sequences = 0  # running or queued
        self._media_room = MediaRoom()
        self._compilers = ThreadPoolExecutor(4, "moeray-grammar")  # apart, so slow grammars hold up no plain prompt

    async def generate(
        self,
        received: Received,
        read: Callable[[Json], tuple[Body, Request]],
        reply_for: Callable[[Body, Generation], AnyReply],
        on_finish: Callable[[Body, AnyReply], Awaitable[None]] | None = None,
    ) -> Response:
        """`read` and `reply_for` are a protocol's two halves. `on_finish` runs before the reply's last byte."""
        self._check_room(1)  # before the costly part
        body, request = await received.compute(read, received.json)
        await self.load_media(received, request.attachments)
        if request.needs_grammar:
            preparing = self._compilers.submit(self.model.prepare, request, self.engine.capacity)
            prompts = await asyncio.wrap_future(preparing)
            await compile_ahead(self.engine, prompts)
        else:
            prompts = await received.compute(self.model.prepare, request, self.engine.capacity)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            visit, generation = visit_of(scope), self._start(prompts)
            try:
                reply = reply_for(body, generation)
                delivery = Delivery(
                    generation=generation,
                    reply=reply,
                    metrics=self.metrics,
                    arrived_at=visit.arrived_at,
                    stall_seconds=self.settings.stalled_client_seconds,
                    before_last_byte=on_finish and (lambda: on_finish(body, reply)),
                )
                visit.deliver(delivery)
                await delivery.run(body.stream, scope, receive, send)
            finally:
                generation.cancel()
                self._sequences -= len(generation.choices)

        return _Deferred(respond)

    async def load_media(self, received: Received, attachments: list[Attachment]) -> None:
        if attachments:
            hold = received.visit.holdings.enter_context(self._media_room.share())
            await received.unless_left(self.model.vision.load(attachments, hold))
            received.small = False

    def _check_room(self, sequences: int) -> None:
        if refusal := self.engine.refusal:
            raise RequestError(f"the engine is not ready: {refusal}", status=503)
        limit = self.engine.max_num_seqs + self.settings.max_queued_sequences
        if sequences > limit:
            raise RequestError(f"prompts times n is {sequences}, and this server holds {limit} sequences at most", "n")
        if self._sequences + sequences > limit:
            raise RequestError(
                f"the queue is full, with {self._sequences} sequences of {limit} (--max-queued-sequences); try again",
                status=429,
                code="rate_limit_exceeded",
            )

    def _start(self, prompts: list[PreparedPrompt]) -> Generation:
        self._check_room(len(prompts) * prompts[0].request.params.n)
        generation = Generation(self.engine, self.model, prompts)
        self._sequences += len(generation.choices)
        return generation
