"""Connects a client to a supervisor's engines, and keeps it connected as they crash, come and go."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError

from moeray.cluster.channel import Endpoint, RouterLink
from moeray.cluster.client import EngineClient
from moeray.cluster.status import EngineStatus, News, Status
from moeray.cluster.totals import Sums, Tally
from moeray.errors import StartupError
from moeray.messages import Progress

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1  # how late other routers hear where a prefix went, and this one that an engine is back
QUIET_SECONDS = 0.5  # while the only engine is connected; a lost connection is noticed at once


class SupervisorLink:
    """To an actor, or to whichever `find` returns: where something starts a dead supervisor again."""

    def __init__(self, actor: Any = None, find: Callable[[], Any] | None = None) -> None:
        self._actor, self._find = actor, find

    async def status(self, news: News | None = None) -> Status:
        while True:
            try:
                if self._actor is None and self._find:
                    self._actor = await asyncio.to_thread(self._find)
                return await self._actor.status.remote(news)
            except (ActorDiedError, OutOfMemoryError, ValueError) as error:  # the last means an unknown name
                if self._find is None:
                    return Status(failure=f"the supervisor died: {error}")
                self._actor = None
                return Status()
            except RayError:  # it cannot be reached for now, and its engines may well be running
                await asyncio.sleep(QUIET_SECONDS)

    async def tally(self, tally: Tally) -> Sums:
        if self._actor is None:
            raise ConnectionError("the supervisor is away")
        return await self._actor.tally.remote(tally)


async def attach(
    client: EngineClient, supervisor: SupervisorLink, on_progress: Callable[[Progress], None] = lambda progress: None
) -> None:
    """Waits for an engine's first load, or raises `StartupError`. The client is then ready if an engine is."""
    while not (status := await supervisor.status()).capacity:
        if status.failure:
            raise StartupError(status.failure)
        on_progress(status.progress)
        await asyncio.sleep(POLL_SECONDS)
    client.capacity, client.tally = status.capacity, supervisor.tally
    client.follow(status)
    following = asyncio.create_task(follow(supervisor, client))
    client.on_close.append(following.cancel)
    while not client.ready and not client.refusal and any(map(takes_sequences, status.engines.values())):
        await asyncio.sleep(POLL_SECONDS / 10)
        status = await supervisor.status()


def takes_sequences(engine: EngineStatus) -> bool:
    return engine.endpoint is not None and not engine.draining


async def follow(supervisor: SupervisorLink, client: EngineClient) -> None:
    """Exchanges news for status, and keeps one connection to each running engine."""
    node = ray.get_runtime_context().get_node_id()
    relays: dict[str, asyncio.Task[None]] = {}  # by run
    try:
        while True:
            status = await supervisor.status(client.news(node))
            client.follow(status)
            running = {each.run: (name, each.endpoint) for name, each in status.engines.items() if each.endpoint}
            over = [relays.pop(run) for run in list(relays) if run not in running or relays[run].done()]
            for task in over:
                task.cancel()
            for error in await asyncio.gather(*over, return_exceptions=True):  # before another takes its name
                if isinstance(error, Exception):
                    logger.error("The connection to an engine failed", exc_info=error)
            for run in running.keys() - relays.keys():
                relays[run] = asyncio.create_task(relay(client, *running[run]))
            quiet = len(status.engines) == 1 and client.ready and not status.court
            await asyncio.sleep(QUIET_SECONDS if quiet else POLL_SECONDS)
    except Exception as error:
        logger.exception("The router lost track of its engines")
        client.fault = error
        client.disconnect(f"the router lost track of its engines ({error!r}); send the request again")
    finally:
        for task in relays.values():
            task.cancel()


async def relay(client: EngineClient, name: str, endpoint: Endpoint) -> None:
    """Returns when the connection is lost."""
    link, connected = RouterLink(endpoint), False
    async with contextlib.aclosing(link.reports()) as reports:
        try:
            async for report in reports:
                if not connected:
                    connected = True
                    client.connect(link, name)
                client.deliver(report, name)
        finally:
            client.suspend(name)
