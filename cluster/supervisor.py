"""The actor that owns an engine. It starts the engine's processes, and again whenever one dies or hangs.

Ray ends the actors and the placement group that an actor made when it dies, so to kill this one frees everything.
"""

import asyncio

from moeray.cluster.engine_actors import EngineActors
from moeray.cluster.restarts import Restarts
from moeray.cluster.status import Status
from moeray.config import EngineConfig


class Supervisor:
    def __init__(self, config: EngineConfig) -> None:
        self._restarts = Restarts()
        self._life = asyncio.get_running_loop().create_task(self._live(config))

    async def status(self) -> Status:
        return self._restarts.status

    async def _live(self, config: EngineConfig) -> None:
        try:
            await self._restarts.keep_alive(EngineActors(config, self._restarts.show))
        except Exception as error:
            self._restarts.give_up(f"the supervisor failed: {error!r}")
            raise
