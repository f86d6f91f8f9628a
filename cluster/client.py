"""A router's handle on an engine: sequences go in, streams of updates come out."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Protocol, Self

from moeray.messages import Cancel, Capacity, Report, Sampling, Stats, Submit, Update


class Connection(Protocol):
    """Carries a client's orders to a scheduler, and calls the client's `deliver` and `disconnect` in return."""

    def send(self, orders: list[Submit | Cancel]) -> None: ...


class SequenceStream:
    """One sequence's updates. Each item is all that gathered since the last read; the last has a finish reason."""

    def __init__(self, forget: Callable[[], None]) -> None:
        self._forget = forget
        self._gathered: list[Update] = []
        self._ended = False
        self._reader: asyncio.Future[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Update]:
        while not self._gathered:
            if self._ended:
                raise StopAsyncIteration
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        updates, self._gathered = self._gathered, []
        return updates

    def cancel(self) -> None:
        """Ends the stream, and frees the sequence's pages. Harmless when it has ended already."""
        self._gathered = []
        self._ended = True
        self._wake()
        self._forget()

    def push(self, update: Update) -> None:
        self._gathered.append(update)
        self._ended = update.finish_reason is not None
        self._wake()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


class EngineClient:
    """Used from one asyncio loop. It outlives a connection, so that an engine can go away and come back."""

    def __init__(self, capacity: Capacity, on_close: Callable[[], None] = lambda: None) -> None:
        self.capacity = capacity
        self.stats = Stats()
        self.failure = "the engine has not started"  # why it is not ready
        self._on_close: Callable[[], None] | None = on_close
        self._connection: Connection | None = None
        self._streams: dict[int, SequenceStream] = {}
        self._ids = itertools.count()
        self._outbox: list[Submit | Cancel] = []

    @property
    def ready(self) -> bool:
        """Whether the engine can produce a token."""
        return self._connection is not None

    def submit(
        self, prompt: list[int], sampling: Sampling, *, priority: int = 0, cache_salt: str = ""
    ) -> SequenceStream:
        """Starts a sequence. If the engine is not ready, the stream ends at once with an error."""
        id = next(self._ids)
        stream = SequenceStream(lambda: self._cancel(id))
        if self.ready:
            self._streams[id] = stream
            self._post(Submit(id=id, prompt=prompt, sampling=sampling, priority=priority, cache_salt=cache_salt))
        else:
            stream.push(Update(id, [], "error", error=self.failure))
        return stream

    def close(self) -> None:
        """Ends live sequences with an error, and frees whatever was started for this client."""
        self.disconnect("the engine was closed")
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            on_close()

    # What a connection calls.

    def connect(self, connection: Connection) -> None:
        self._connection = connection

    def deliver(self, report: Report) -> None:
        self.stats = report.stats
        streams = self._streams
        for update in report.updates:
            if stream := streams.get(update.id):  # or it was cancelled while the report travelled
                stream.push(update)
                if update.finish_reason is not None:
                    del streams[update.id]

    def disconnect(self, cause: str) -> None:
        self._connection = None
        self.failure = cause
        self._outbox.clear()
        self.deliver(Report([Update(id, [], "error", error=cause) for id in self._streams], Stats()))

    def _cancel(self, id: int) -> None:
        if self._streams.pop(id, None):
            self._post(Cancel(id))

    def _post(self, order: Submit | Cancel) -> None:
        """Orders made in one turn of the loop travel together, so a batch reaches the scheduler whole."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(order)

    def _flush(self) -> None:
        orders, self._outbox = self._outbox, []
        if orders and self._connection is not None:
            self._connection.send(orders)
