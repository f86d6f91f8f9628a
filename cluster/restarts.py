"""When a supervisor starts an engine again, and when it calls it failed."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec.structs import replace

from moeray.cluster.calls import Displaced, EngineFailure
from moeray.cluster.channel import Endpoint
from moeray.cluster.status import EngineStatus
from moeray.errors import StartupError
from moeray.messages import Capacity, Progress

DELAYS = (0.0, 2.0, 10.0)  # seconds before each try; a failed one may have met memory that was not free yet
FAILED_DELAY = 60.0  # between the tries of an engine that has failed
LEAST_START_LIMIT = 300.0  # seconds; a restart may take this long, or three times as long as the first start
PATIENCE = (1, 4, 16)  # times that, for each try: a new node has no cache, and downloads the model first


class Engine(Protocol):
    """An engine's processes. After `stop`, they can be started again."""

    def place(self) -> Awaitable[None]: ...
    def start(self) -> Awaitable[tuple[Capacity, Endpoint]]: ...
    def failure(self) -> Awaitable[str]: ...
    def stop(self) -> Awaitable[None]: ...


class Restarts:
    def __init__(self, on_recovery: Callable[[], None] = lambda: None) -> None:
        self.status = EngineStatus()
        self._on_recovery = on_recovery
        self._start_limit: float | None = None

    def show(self, progress: Progress) -> None:
        self.status = replace(self.status, progress=progress)

    async def keep_alive(self, engine: Engine) -> None:
        """Until it is cancelled. Crashes have no bound here: routers end what causes them."""
        await self._start_at_last(engine, DELAYS[:1], "{}")
        while True:
            cause = await engine.failure()
            self.status = EngineStatus(Progress("Restarting"), crashed_run=self.status.run, crash=cause)
            await engine.stop()  # all of it: ranks cannot go on without one another, and NCCL's abort can block
            failure = f"the engine crashed, and {len(DELAYS)} restarts failed; the last because {{}}"
            await self._start_at_last(engine, DELAYS, failure)
            self._on_recovery()

    async def _start_at_last(self, engine: Engine, delays: tuple[float, ...], failure: str) -> None:
        """It has a `failure` from the last of the `delays` until it starts."""
        for tries, delay in enumerate(itertools.chain(delays, itertools.repeat(FAILED_DELAY)), 1):
            await asyncio.sleep(delay)
            try:
                return await self._start(engine, PATIENCE[min(tries, len(PATIENCE)) - 1])
            except (StartupError, EngineFailure) as error:
                if tries >= len(delays):
                    self.status = replace(self.status, failure=failure.format(error))
                await engine.stop()

    async def _start(self, engine: Engine, patience: int) -> None:
        while True:
            await engine.place()
            began = time.monotonic()
            try:
                async with asyncio.timeout(self._start_limit and patience * self._start_limit):
                    capacity, endpoint = await engine.start()
                break
            except TimeoutError:
                raise EngineFailure(f"it hung at the stage '{self.status.progress.stage}'") from None
            except Displaced:
                await engine.stop()
        self._start_limit = self._start_limit or max(LEAST_START_LIMIT, 3 * (time.monotonic() - began))
        started = {"run": secrets.token_hex(8), "capacity": capacity, "endpoint": endpoint, "failure": None}
        self.status = replace(self.status, progress=Progress("Ready"), **started)
