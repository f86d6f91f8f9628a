"""Sends a generation to its client, streamed or whole, and stops it when the client leaves or stops reading."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from moeray.serving.errors import GenerationError, RequestError
from moeray.serving.generation.reader import Delta
from moeray.serving.generation.run import Generation
from moeray.serving.http.replies import error_response, id_headers, json_response
from moeray.serving.monitoring.metrics import Metrics
from moeray.serving.protocols import wire

_INLINE_LOGPROBS = 64  # positions; more are written in a thread, as megabytes of them would hold up every stream
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


@dataclass(kw_only=True)
class Delivery:
    generation: Generation
    reply: wire.Reply
    metrics: Metrics
    arrived_at: float
    stall_seconds: float
    before_last_byte: Callable[[], Awaitable[None]] | None = None
    first_token_seconds: float | None = None
    queue_seconds: float = 0.0
    done: bool = False
    error: RequestError | None = None
    _writing_since: float | None = None

    async def run(self, stream: bool, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._stream(send) if stream else self._whole(scope, receive, send))
        leaving = asyncio.create_task(until_disconnect(receive))
        try:
            while not (sending.done() or leaving.done() or self._stalled()):
                await asyncio.wait([sending, leaving], timeout=self.stall_seconds / 4, return_when="FIRST_COMPLETED")
            if sending.done():
                sending.result()
        except OSError:  # how some servers say that the client has left
            pass
        finally:
            sending.cancel()
            leaving.cancel()

    def _stalled(self) -> bool:
        return self._writing_since is not None and time.monotonic() - self._writing_since > self.stall_seconds

    async def _deltas(self) -> AsyncIterator[list[Delta]]:
        metrics, last_at, now = self.metrics, [0.0] * len(self.generation.choices), 0.0
        async for deltas in self.generation:
            now = time.monotonic()
            if self.first_token_seconds is None:
                self.first_token_seconds = now - self.arrived_at
                self.queue_seconds = self.generation.choices[deltas[0].index].queue_seconds
                metrics.count_start(self.generation, self.first_token_seconds, self.queue_seconds)
            for delta in deltas:
                metrics.output_tokens += len(delta.tokens)
                if delta.tokens and not delta.first:
                    metrics.inter_token.observe(now - last_at[delta.index], len(delta.tokens))
                last_at[delta.index] = now
            yield deltas
        if self.before_last_byte is not None:
            await self.before_last_byte()
        self.done, seconds = True, now - self.arrived_at
        metrics.count_end(self.generation, seconds, seconds - (self.first_token_seconds or 0), self.queue_seconds)

    async def _stream(self, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            self._writing_since = time.monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": more})
            self._writing_since = None

        headers = [*_STREAM_HEADERS, *id_headers(self.reply.id)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if opening := self.reply.opening():
            await write(opening)
        try:
            async for deltas in self._deltas():
                heavy = self._logprobs_in(deltas) > _INLINE_LOGPROBS
                if events := await asyncio.to_thread(self.reply.events, deltas) if heavy else self.reply.events(deltas):
                    await write(events)
            await write(self.reply.closing(), more=False)
        except GenerationError as error:
            self.error = error.for_client()
            await write(self.reply.failure(self.error), more=False)

    def _logprobs_in(self, deltas: list[Delta]) -> int:
        count = 0
        for delta in deltas:
            count += len(delta.logprobs)
            if delta.first:
                count += len(self.generation.choices[delta.index].prompt_logprobs or ())
        return count

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._deltas():
                pass
            choices = self.generation.choices
            heavy = sum(len(each.logprobs) + len(each.prompt_logprobs or ()) for each in choices) > _INLINE_LOGPROBS
            whole = await asyncio.to_thread(self.reply.whole) if heavy else self.reply.whole()
            response = json_response(whole)
        except GenerationError as error:
            self.error = error.for_client()
            response = error_response(self.error, scope)
        response.raw_headers += id_headers(self.reply.id)
        await response(scope, receive, send)


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
