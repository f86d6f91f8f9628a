"""The life of a whole server, seen from the command that starts it: cluster, engine and router, up and down."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from moeray.cluster.ray_engine import absolute, find_supervisor, ray_cluster, supervised_engine
from moeray.cluster.status import Status, status_of
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.messages import Capacity, Progress
from moeray.serving.errors import RequestError
from moeray.serving.generation.model import ServedModel
from moeray.serving.generation.request import Chat, Message
from moeray.serving.listening import listen, local_url
from moeray.serving.settings import ServerSettings


class Server:
    """Ray and Serve take seconds to import, so each is imported only once there is work going on behind it."""

    def __init__(self, name: str, config: EngineConfig, settings: ServerSettings, host: str, port: int) -> None:
        self.name, self.host, self.port = name, host, port
        self.config = replace(
            config, model=absolute(config.model), tokenizer=config.tokenizer and absolute(config.tokenizer)
        )
        self.settings = replace(
            settings,
            served_model_name=settings.served_model_name or config.model,
            chat_template=settings.chat_template and absolute(settings.chat_template),
            request_log=settings.request_log and os.path.abspath(settings.request_log),
        )
        self.can_chat = False
        self._supervisor: Any = None

    @property
    def url(self) -> str:
        return local_url(self.host, self.port)

    @contextlib.contextmanager
    def running(self, ray_address: str | None, replacing: bool, show: Callable[[Progress], None]) -> Iterator[Capacity]:
        """Yields once it answers requests."""
        if not (replacing and ray_address):  # or the port is the old server's for now
            self._check_port()
        # What the router would refuse is found now, and not after minutes of loading weights.
        show(Progress("Reading the tokenizer"))
        self.can_chat = can_chat(ServedModel(self.config, self.settings))
        show(Progress("Joining Ray" if ray_address else "Starting Ray"))
        with ray_cluster(ray_address) as embedded:
            if not embedded:
                self._make_way(replacing)
            with supervised_engine(self.config, embedded, self.name) as self._supervisor:
                show(Progress("Starting the workers"))
                from moeray.serving.deployment import deployed_router

                with deployed_router(
                    self.name, self.config, self.settings, self._supervisor, self.host, self.port, embedded
                ):
                    yield self._wait_until_ready(show)

    def wait_for_failure(self, tell: Callable[[str], None]) -> str:
        """Tells of each crash and recovery, and returns why the supervisor gave up."""
        seen = Status()
        while (status := asyncio.run(status_of(self._supervisor))).failure is None:
            if status.crashes > seen.crashes:
                tell(f"The engine is restarting, and requests wait for it: {status.last_crash}")
            if status.recoveries > seen.recoveries:
                tell("The engine has recovered.")
            elif status.progress.stage.startswith("Waiting") and not seen.progress.stage.startswith("Waiting"):
                tell(status.progress.stage)
            seen = status
            time.sleep(1)
        return status.failure

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the live ones this long to finish."""
        from moeray.serving.deployment import drain_router

        drain_router(self.name, seconds)

    def _check_port(self) -> None:
        with listen(self.host, self.port) as probe:
            self.port = probe.getsockname()[1]

    def _make_way(self, replacing: bool) -> None:
        import ray

        from moeray.serving.deployment import remove_router

        supervisor = find_supervisor(self.name)
        if replacing:
            remove_router(self.name)
            if supervisor:
                ray.kill(supervisor)
            self._check_port()
        elif supervisor:
            raise StartupError(f"the cluster has a server named {self.name}; give another --name, or --replace it")

    def _wait_until_ready(self, show: Callable[[Progress], None]) -> Capacity:
        from moeray.serving.deployment import router_is_up

        while True:
            status = asyncio.run(status_of(self._supervisor))
            if status.failure:
                raise StartupError(status.failure)
            if status.capacity and router_is_up(self.name):
                return status.capacity
            show(Progress("Starting the router") if status.capacity else status.progress)
            time.sleep(0.1)


def can_chat(model: ServedModel) -> bool:
    try:
        model.render(Chat(messages=[Message("user", "Hello!")]))
    except RequestError:
        return False
    return True
