"""When a supervisor starts its engine again, and when it gives up."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Protocol

from msgspec.structs import replace

from moeray.cluster.calls import EngineFailure
from moeray.cluster.channel import Endpoint
from moeray.cluster.status import Status
from moeray.errors import StartupError
from moeray.messages import Capacity, Progress

DELAYS = (0.0, 2.0, 10.0)  # seconds before each try; a failed one may have met memory that was not free yet
LEAST_START_LIMIT = 300.0  # seconds; a restart may take this long, or three times as long as the first start


class Engine(Protocol):
    """An engine's processes. After `stop`, they can be started again."""

    def place(self) -> Awaitable[None]: ...
    def start(self) -> Awaitable[tuple[Capacity, Endpoint]]: ...
    def failure(self) -> Awaitable[str]: ...
    def stop(self) -> Awaitable[None]: ...


class Restarts:
    def __init__(self) -> None:
        self.status = Status()
        self._start_limit: float | None = None

    def show(self, progress: Progress) -> None:
        self.status = replace(self.status, progress=progress)

    def give_up(self, failure: str) -> None:
        self.status = replace(self.status, capacity=None, endpoint=None, failure=failure)

    async def keep_alive(self, engine: Engine) -> None:
        """Returns when the engine cannot be started. Crashes have no bound here: routers end what causes them."""
        try:
            await self._start(engine)
            while True:
                cause = await engine.failure()
                crashes = self.status.crashes + 1
                self.status = Status(Progress("Restarting"), crashes=crashes, last_crash=cause)
                await self._restart(engine)
        except (StartupError, EngineFailure) as error:
            self.give_up(str(error))
        finally:
            await engine.stop()

    async def _restart(self, engine: Engine) -> None:
        for delay in DELAYS:
            await engine.stop()  # all of it: ranks cannot go on without one another, and NCCL's abort can block
            await asyncio.sleep(delay)
            try:
                return await self._start(engine)
            except (StartupError, EngineFailure) as error:
                cause = str(error)
        raise EngineFailure(f"the engine crashed, and {len(DELAYS)} restarts failed; the last because {cause}")

    async def _start(self, engine: Engine) -> None:
        await engine.place()
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._start_limit):
                capacity, endpoint = await engine.start()
        except TimeoutError:
            raise EngineFailure(f"it hung at the stage '{self.status.progress.stage}'") from None
        self._start_limit = self._start_limit or max(LEAST_START_LIMIT, 3 * (time.monotonic() - began))
        self.status = replace(self.status, progress=Progress("Ready"), capacity=capacity, endpoint=endpoint)
