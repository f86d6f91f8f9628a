"""A router's handle on an engine: sequences go in, streams of updates come out."""

import asyncio
import itertools
import operator
from collections.abc import Callable
from typing import Protocol, Self

from msgspec.structs import astuple, replace

from moeray.cluster.replay import Entry, Journal, fail
from moeray.messages import Cancel, Capacity, Report, Sampling, Stats, Submit, Update


class Connection(Protocol):
    """Carries a client's orders to a scheduler, and calls the client's `deliver` and `disconnect` in return."""

    def send(self, orders: list[Submit | Cancel]) -> None: ...


class SequenceStream:
    """One sequence's updates. Each item is all that gathered since the last read; the last has a finish reason."""

    def __init__(self) -> None:
        self.on_cancel: Callable[[], None] | None = None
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
        on_cancel, self.on_cancel = self.on_cancel, None  # which breaks a cycle of references
        if on_cancel is not None:
            on_cancel()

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
        self.recoveries = 0
        self._failure: str | None = "the engine has not started"  # None while it runs or is expected back
        self._draining = False
        self._on_close: Callable[[], None] | None = on_close
        self._connection: Connection | None = None
        self._journal = Journal(self._post)
        self._stats = Stats()
        self._earlier_stats = Stats()  # the totals of the schedulers that crashed
        self._arrivals = itertools.count()
        self._outbox: list[Submit | Cancel] = []

    @property
    def ready(self) -> bool:
        """Whether a new request would get a token without waiting for a restart."""
        return self._connection is not None and not self._draining

    @property
    def refusal(self) -> str | None:
        """Why no new request should be taken. There is none during a restart: its sequences wait."""
        return self._failure or ("the server is shutting down; try another" if self._draining else None)

    @property
    def stats(self) -> Stats:
        stats = Stats(*map(operator.add, astuple(self._earlier_stats), astuple(self._stats)))
        stats.waiting += self._journal.held
        return stats

    def submit(
        self, prompt: list[int], sampling: Sampling, *, priority: int = 0, cache_salt: str = ""
    ) -> SequenceStream:
        """Starts a sequence. If the engine has failed for good, the stream ends at once with an error."""
        id = next(self._arrivals)
        stream = SequenceStream()
        submit = Submit(id=id, prompt=prompt, sampling=sampling, priority=priority, cache_salt=cache_salt)
        entry = Entry(submit, stream.push)
        if self._failure:
            fail(entry, self._failure)
        else:
            stream.on_cancel = lambda: self._journal.cancel(entry)
            self._journal.add(entry)
        return stream

    def drain(self) -> None:
        """Gives a `refusal` from now on. Live sequences go on, through a restart too."""
        self._draining = True

    def close(self, cause: str = "the engine was closed") -> None:
        """Ends live sequences with an error, and frees whatever was started for this client."""
        self.disconnect(cause)
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            on_close()

    # What a connection calls.

    def connect(self, connection: Connection, capacity: Capacity | None = None) -> None:
        """Sends the live sequences again, each with its output so far."""
        self._connection, self._failure = connection, None
        self.capacity = capacity or self.capacity
        self._journal.resume(self.capacity)

    def deliver(self, report: Report) -> None:
        self._stats = report.stats
        self._journal.record(report.updates)

    def suspend(self) -> None:
        """The connection is lost, and live sequences wait for the next."""
        self._connection = None
        self._outbox.clear()
        self._stats = replace(self._stats, running=0, waiting=0, kv_usage=0.0)
        self._journal.pause()

    def crashed(self, cause: str) -> None:
        """The next connection will be to another scheduler."""
        self.suspend()
        self._journal.blame(cause)
        self._earlier_stats, self._stats = replace(self.stats, waiting=0), Stats()

    def disconnect(self, cause: str) -> None:
        """The engine is not coming back."""
        self.suspend()
        self._failure = cause
        self._journal.fail_all(cause)

    def _post(self, order: Submit | Cancel) -> None:
        """Orders made in one turn of the loop travel together, so a batch reaches the scheduler whole."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(order)

    def _flush(self) -> None:
        orders, self._outbox = self._outbox, []
        if orders and self._connection is not None:
            self._connection.send(orders)
