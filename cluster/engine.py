"""Starts an engine for a program of its own, such as `LLM`."""

from collections.abc import Callable

from moeray.cluster.client import EngineClient
from moeray.config import EngineConfig
from moeray.messages import Progress


async def start_engine(
    config: EngineConfig, *, ray_address: str | None = None, on_progress: Callable[[Progress], None] | None = None
) -> EngineClient:
    """Loads the model, or raises `StartupError`. Closing the client frees everything that was started."""
    from moeray.cluster.in_process import start_in_process

    return await start_in_process(config, on_progress or (lambda progress: None))
