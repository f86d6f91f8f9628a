"""Connects a client to a supervised engine, and again after every loss of the connection."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from moeray.cluster.channel import RouterLink
from moeray.cluster.client import EngineClient
from moeray.cluster.status import status_of
from moeray.errors import StartupError
from moeray.messages import Progress

POLL_SECONDS = 0.05  # while the engine starts, which it delays by at most this
RETRY_SECONDS = 0.5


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
    while True:
        status = await status_of(supervisor)
        if status.failure:
            client.disconnect(status.failure.partition("\n")[0])
        elif status.endpoint:
            link = RouterLink(status.endpoint)
            async with contextlib.aclosing(link.reports()) as reports:
                async for report in reports:
                    client.connect(link)
                    client.deliver(report)
            client.disconnect("the engine stopped answering; the server's log has the cause")
        await asyncio.sleep(RETRY_SECONDS)
