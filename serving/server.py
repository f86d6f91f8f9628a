"""The life of a whole server, seen from the command that starts it: cluster, engines and routers, up and down."""

import asyncio
import contextlib
import importlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from moeray.cluster.narrator import Narrator
from moeray.cluster.ray_engine import ray_cluster, supervised, supervisor_name
from moeray.cluster.status import EngineStatus, Status
from moeray.errors import StartupError
from moeray.messages import Capacity, Progress
from moeray.serving.claim import Claim
from moeray.serving.listening import listen, local_url, reserve_when_free
from moeray.serving.server_config import ModelConfig, ServerConfig, with_absolute_paths, with_pinned_commits

LEAVING_SECONDS = 30  # for the command of a replaced server to notice, end and free the port


class Server:
    """Ray and Serve take seconds to import, so each is imported only once there is work going on behind it."""

    _claim: Claim  # once it runs

    def __init__(self, name: str, config: ServerConfig, variables: dict[str, str], picks_layout: bool) -> None:
        self.name, self._variables, self._picks_layout = name, variables, picks_layout
        self.config = replace(config, models=[with_absolute_paths(model) for model in config.models])
        self.can_chat = False
        self.chosen_flags: list[str] = []  # those of a layout that it picked
        self._supervisors: list[Any] = []
        os.environ.update(variables)

    @property
    def url(self) -> str:
        return local_url(self.config.host, self.config.port or 0)

    @contextlib.contextmanager
    def running(
        self, ray_address: str | None, replacing: bool, show: Callable[[Progress], None]
    ) -> Iterator[list[Capacity]]:
        """Yields once every engine answers requests, with each model's capacity."""
        self._claim = Claim(self.name, replacing)
        with contextlib.ExitStack() as stack:
            if not (port_is_taken := replacing and ray_address):  # by the old server, for now
                self._reserve_port(stack)
            show(Progress("Joining Ray" if ray_address else "Starting Ray"))
            engines = [model.engine for model in self.config.models for _ in range(model.scaling.most_in_all)]
            embedded = stack.enter_context(ray_cluster(ray_address, engines, self._variables, self._prepare))
            if port_is_taken:  # a port that routers cannot share is not theirs, and must not cost the old server
                listen(self.config.host, self.config.port or 0, shared=True).close()
            replaced = not embedded and self._claim.make()
            if port_is_taken:
                self._reserve_port(stack, LEAVING_SECONDS if replaced else 0)
            if self._picks_layout:
                self._pick_layout(show)
            while not self._start_supervisors(stack, embedded):
                self._claim.make()
            show(Progress("Starting the workers"))
            from moeray.serving.deployment import start_routers

            stack.callback(self._claim.give_up)
            start_routers(self.name, self.config, self._supervisors)
            yield self._wait_until_ready(show)

    def wait_for_failure(self, tell: Callable[[str], None]) -> str:
        """Tells what becomes of the engines, and returns the cause when no model has one that can start."""
        narrator = Narrator(self._engines(statuses := self._statuses()))
        while not all(status.failure for status in statuses):
            time.sleep(1)
            for line in narrator.lines(self._engines(statuses := self._statuses()), time.monotonic()):
                tell(line)
        return statuses[0].failure or ""

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the live ones this long to finish."""
        from moeray.serving.deployment import drain_routers

        if not self._claim.is_lost():
            drain_routers(self.name, seconds)

    def _prepare(self) -> None:
        """What a router would refuse is found now, and not after minutes of loading weights."""
        from moeray.serving.monitoring.request_log import RequestLog

        settings = self.config.models[0].settings
        if self.config.require_api_key and not settings.api_key:
            raise StartupError("require_api_key is set, and there is no key; set MOERAY_API_KEY")
        if settings.request_log:
            RequestLog(settings.request_log)
        self.config = with_pinned_commits(self.config)
        self.can_chat, *_ = map(can_chat, self.config.models)
        importlib.import_module("moeray.serving.deployment")

    def _pick_layout(self, show: Callable[[Progress], None]) -> None:
        from moeray.cluster.planning.automatic import fitted
        from moeray.cluster.planning.layouts import flags_of

        [model] = self.config.models
        show(Progress("Choosing a layout"))
        engine = fitted(model.engine, model.scaling.most_in_all)
        self.config, self.chosen_flags = replace(self.config, models=[replace(model, engine=engine)]), flags_of(engine)

    def _reserve_port(self, stack: contextlib.ExitStack, seconds: float = 0) -> None:
        holder = stack.enter_context(reserve_when_free(self.config.host, self.config.port or 0, seconds))
        self.config = replace(self.config, port=holder.getsockname()[1])

    def _start_supervisors(self, stack: contextlib.ExitStack, embedded: bool) -> bool:
        """Returns False if a command that started together with this one has got their names first."""
        from ray.exceptions import ActorAlreadyExistsError

        self._supervisors = []
        with contextlib.suppress(ActorAlreadyExistsError):
            for number, model in enumerate(self.config.models):
                arguments, name = self.config.supervisor_arguments(model), f"{self.name}/{supervisor_name(number)}"
                self._supervisors.append(stack.enter_context(supervised(*arguments, embedded=embedded, name=name)))
        self._claim.check()
        return len(self._supervisors) == len(self.config.models)

    def _statuses(self) -> list[Status]:
        from moeray.cluster.attachment import SupervisorLink

        statuses = [asyncio.run(SupervisorLink(supervisor).status()) for supervisor in self._supervisors]
        if any(status.failure for status in statuses):
            self._claim.check()
        return statuses

    def _engines(self, statuses: list[Status]) -> dict[str, EngineStatus]:
        """By what people are to call them."""
        return {
            f"Engine {name}" + (f" of {model.name}" if len(statuses) > 1 else ""): engine
            for model, status in zip(self.config.models, statuses, strict=True)
            for name, engine in status.all_engines.items()
        }

    def _wait_until_ready(self, show: Callable[[Progress], None]) -> list[Capacity]:
        from moeray.serving.deployment import routers_are_up

        while True:
            statuses = self._statuses()
            self._claim.check()  # its routers go before its supervisors
            failures = [each.failure for each in statuses] + [each.failure for each in self._engines(statuses).values()]
            if failure := next(filter(None, failures), None):
                raise StartupError(failure)
            starting = [status for status in statuses if not status.capacity]
            starting += [one for one in statuses if not all(each.capacity for each in one.all_engines.values())]
            if not starting and routers_are_up(self.name):
                return [status.capacity for status in statuses if status.capacity]
            show(starting[0].progress if starting else Progress("Starting the routers"))
            time.sleep(0.1)


def can_chat(config: ModelConfig) -> bool:
    from moeray.serving.errors import RequestError
    from moeray.serving.generation.model import ServedModel
    from moeray.serving.generation.request import Chat, Message

    model = ServedModel(config.engine, config.settings)
    try:
        model.render(Chat(messages=[Message("user", "Hello!")]))
    except RequestError:
        return False
    return True
