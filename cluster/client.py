"""A router's handle on a model's engines: sequences go in, streams of updates come out."""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, Self

from msgspec.structs import replace

from moeray.cluster.replay import Entry, Journal, fail
from moeray.cluster.routing import Line
from moeray.cluster.scaling import Load
from moeray.cluster.status import News, Status
from moeray.cluster.totals import EngineView, Sums, Tally
from moeray.messages import Cancel, Capacity, Media, Report, Sampling, Stats, Submit, Update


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


class Orders:
    """Those made in one turn of the loop travel together, so a batch reaches the scheduler whole."""

    def __init__(self, connection: Connection) -> None:
        self.connection: Connection | None = connection
        self._orders: list[Submit | Cancel] = []

    def post(self, order: Submit | Cancel) -> None:
        if not self._orders:
            asyncio.get_running_loop().call_soon(self._flush)
        self._orders.append(order)

    def _flush(self) -> None:
        orders, self._orders = self._orders, []
        if self.connection is not None:
            self.connection.send(orders)


class EngineClient:
    """Used from one asyncio loop. It outlives its connections, so that engines can come, go away and come back."""

    capacity: Capacity  # of the engine with the shortest context

    def __init__(self, capacity: Capacity | None = None, on_close: Callable[[], None] = lambda: None) -> None:
        """Without a `capacity`, it must be attached before it is used."""
        if capacity:
            self.capacity = capacity
        self.tally: Callable[[Tally], Awaitable[Sums]] | None = None  # the supervisor's, if there is one
        self._id = secrets.token_hex(8)
        self._status = Status()
        self._failure: str | None = "the engine has not started"  # None while one runs or is expected back
        self._draining = False
        self.fault: BaseException | None = None  # why it no longer follows its supervisor; only a new client helps
        self.on_close: list[Callable[[], object]] = [on_close]  # called once, the last first
        self._journal = Journal()
        self._orders: dict[str, Orders] = {}
        self._reported: dict[str, tuple[str, Stats]] = {}  # each engine's latest run, and its figures
        self._arrivals = itertools.count()

    @property
    def ready(self) -> bool:
        """Whether a new request would get a token without waiting for a restart."""
        return not self.refusal and any(not line.draining for line in self._journal.lines.values())

    @property
    def refusal(self) -> str | None:
        """Why no new request should be taken. There is none during a restart: its sequences wait."""
        draining = self._draining or self._status.drain
        return self._failure or ("the server is shutting down; try another" if draining else None)

    @property
    def held(self) -> int:
        """Sequences that wait here for an engine."""
        return self._journal.held

    @property
    def recoveries(self) -> int:
        return self._status.recoveries

    @property
    def max_num_seqs(self) -> int:
        """Of all engines together."""
        return self.capacity.max_num_seqs * max(1, len(self._status.engines))

    @property
    def stats(self) -> Stats:
        """The numbers of the engines' latest runs, added up."""
        each = [stats for _, stats in self._reported.values()] or [Stats()]
        total = Stats.added_up(each)
        return replace(total, waiting=total.waiting + self.held, rank_tokens=each[0].rank_tokens)

    def views(self) -> list[EngineView]:
        views = []
        for name in self._status.engines or self._reported:
            line, (run, stats) = self._journal.lines.get(name), self._reported.get(name, ("", Stats()))
            views.append(EngineView(name, run, line is not None and not line.draining, stats))
        return views

    def submit(
        self,
        prompt: list[int],
        sampling: Sampling,
        *,
        priority: int = 0,
        cache_salt: str = "",
        media: Sequence[Media] = (),
        marks: Sequence[int] = (),
        engine: str | None = None,
    ) -> SequenceStream:
        """Starts a sequence, by choice on a named `engine`. If all have failed, it ends at once with an error."""
        id = next(self._arrivals)
        stream = SequenceStream()
        submit = Submit(
            id=id, prompt=prompt, sampling=sampling, priority=priority, cache_salt=cache_salt,
            media=list(media), marks=list(marks),
        )  # fmt: skip
        entry = Entry(submit, stream.push)
        if self._failure:
            fail(entry, self._failure)
        else:
            stream.on_cancel = lambda: self._journal.cancel(entry)
            self._journal.add(entry, engine)
        return stream

    def drain(self) -> None:
        """Gives a `refusal` from now on. Live sequences go on, through a restart too."""
        self._draining = True

    def close(self, cause: str = "the engine was closed") -> None:
        """Ends live sequences with an error, and frees whatever was started for this client."""
        self.disconnect(cause)
        while self.on_close:
            self.on_close.pop()()

    # What a connection calls.

    def connect(self, connection: Connection, name: str = "0") -> None:
        """Held sequences are sent, each with its output so far."""
        engine = self._status.engines.get(name)
        run, capacity = (engine.run, engine.capacity or self.capacity) if engine else (self._id, self.capacity)
        orders = self._orders[name] = Orders(connection)
        self._reported[name] = (run, Stats())
        self._failure = None
        self._journal.open(Line(name, run, capacity, orders.post, draining=bool(engine and engine.draining)))
        capacities = [line.capacity for line in self._journal.lines.values()]
        self.capacity = min(capacities, key=lambda each: each.max_model_len)

    def deliver(self, report: Report, name: str = "0") -> None:
        if line := self._journal.lines.get(name):
            self._reported[name] = (line.run, report.stats)
            self._journal.record(line, report)

    def suspend(self, name: str = "0") -> None:
        """The connection is lost. Its sequences go to another engine, or wait for one."""
        if orders := self._orders.pop(name, None):
            orders.connection = None
            run, stats = self._reported[name]
            self._reported[name] = (run, replace(stats, running=0, waiting=0, kv_usage=0.0))
            self._journal.lose(name)

    def disconnect(self, cause: str) -> None:
        """No engine is expected back."""
        self._failure = cause
        self._journal.fail_all(cause)
        for name in list(self._orders):
            self.suspend(name)

    # The exchange with a supervisor.

    def news(self, node: str = "") -> News:
        journal = self._journal
        figures = [self._reported[name] for name in journal.lines]
        return News(
            router=self._id,
            node=node,
            loads={run: Load(stats.running, stats.waiting, stats.kv_usage) for run, stats in figures},
            sequences=journal.live,
            has_suspects=journal.has_suspects,
            placed=journal.routing.news(),
            cursor=self._status.cursor,
        )

    def follow(self, status: Status) -> None:
        journal, self._status = self._journal, status
        if status.failure:
            return self.disconnect(first_line(status.failure))
        self._failure = None
        runs = {engine.run: engine for engine in status.engines.values() if engine.endpoint}
        for line in list(journal.lines.values()):
            if line.run in runs:
                line.draining = runs[line.run].draining
            else:
                self.suspend(line.name)
        self._reported = {name: last for name, last in self._reported.items() if name in status.engines}
        if journal.trial and journal.trial.line.run not in runs:
            crashes = {engine.crashed_run: engine.crash for engine in status.engines.values()}
            if cause := crashes.get(journal.trial.line.run):
                journal.convict(first_line(cause))
            journal.adjourn()
        lines = {line.run: line for line in journal.lines.values()}
        for run, keys in status.placed:
            if run in lines:
                lines[run].remember(keys)
        engine, router = status.court or (None, None)
        journal.keep_court(engine, presiding=router == self._id)


def first_line(cause: str) -> str:
    """The rest is a traceback, which is for the server's log."""
    return cause.partition("\n")[0]
