"""Starts an engine for a program of its own, such as `LLM`."""

import contextlib
from collections.abc import Callable

from moeray.cluster.client import EngineClient
from moeray.cluster.in_process import start_in_process
from moeray.config import EngineConfig
from moeray.messages import Progress


async def start_engine(
    config: EngineConfig, *, ray_address: str | None = None, on_progress: Callable[[Progress], None] | None = None
) -> EngineClient:
    """Loads the model, or raises `StartupError`. Closing the client frees everything that was started.

    One rank runs in this process, unless a cluster is named. More run on Ray.
    """
    on_progress = on_progress or (lambda progress: None)
    if config.ranks == 1 and ray_address is None:
        return await start_in_process(config, on_progress)

    from moeray.cluster.ray_engine import ray_cluster, supervised

    on_progress(Progress("Starting Ray"))
    started = contextlib.ExitStack()
    client = EngineClient(on_close=started.close)
    try:
        embedded = started.enter_context(ray_cluster(ray_address, [config]))
        supervisor = started.enter_context(supervised(config, embedded=embedded))

        from moeray.cluster.attachment import SupervisorLink, attach

        await attach(client, SupervisorLink(supervisor), on_progress)
        return client
    except BaseException:
        client.close()
        raise
