"""Connects a client to a supervised engine, and again after every loss of the connection."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from moeray.cluster.calls import first_of
from moeray.cluster.channel import RouterLink
from moeray.cluster.client import EngineClient
from moeray.cluster.status import Status, status_of
from moeray.errors import StartupError
from moeray.messages import Progress

POLL_SECONDS = 0.05  # while the engine starts, which it delays by at most this
WATCH_SECONDS = 1.0  # while connected; a lost connection is noticed at once


async def attach(
    supervisor: Any,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    on_close: Callable[[], None] = lambda: None,
) -> EngineClient:
    """Waits for the engine to load, and returns a client that is ready. Raises `StartupError` if it cannot load."""
    while (status := await status_of(supervisor)).capacity is None:
        if status.failure:
            raise StartupError(status.failure)
        on_progress(status.progress)
        await asyncio.sleep(POLL_SECONDS)

    def close() -> None:
        following.cancel()
        on_close()

    client = EngineClient(status.capacity, close)
    following = asyncio.create_task(follow(supervisor, client))
    try:
        while not client.ready:
            if failure := (await status_of(supervisor)).failure:
                raise StartupError(failure)
            await asyncio.sleep(POLL_SECONDS)
    except BaseException:
        following.cancel()
        raise
    return client


async def follow(supervisor: Any, client: EngineClient) -> None:
    """Keeps the client connected to the scheduler of the moment, until the supervisor gives up."""
    crashes = 0
    while not (status := await status_of(supervisor)).failure:
        if status.crashes != crashes:
            crashes = status.crashes
            client.crashed(first_line(status.last_crash))
        client.recoveries = status.recoveries
        if status.endpoint:
            await stay_connected(supervisor, status, client)
        await asyncio.sleep(POLL_SECONDS)
    client.disconnect(first_line(status.failure))


async def stay_connected(supervisor: Any, status: Status, client: EngineClient) -> None:
    """Returns when the connection is lost, or is to a scheduler that the supervisor has given up."""

    async def relay() -> None:
        assert status.endpoint
        link = RouterLink(status.endpoint)
        async with contextlib.aclosing(link.reports()) as reports:
            connected = False
            try:
                async for report in reports:
                    if not connected:
                        connected = True
                        client.connect(link, status.capacity)
                    client.deliver(report)
            finally:
                client.suspend()

    async def until_replaced() -> None:
        while await status_of(supervisor) == status:
            await asyncio.sleep(WATCH_SECONDS)

    await first_of(relay(), until_replaced())


def first_line(cause: str) -> str:
    """The rest is a traceback, which is for the server's log."""
    return cause.partition("\n")[0]
