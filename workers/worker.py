"""One rank of an engine. Ray makes an actor of it; with one rank it also runs without Ray."""

import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from moeray.config import EngineConfig
from moeray.messages import Capacity, Progress, Step, StepLink
from moeray.workers.balancing.balancer import follow_load
from moeray.workers.collectives import rendezvous as meeting
from moeray.workers.hardware import choose_platform
from moeray.workers.sampling.pending import PendingStep
from moeray.workers.startup import Startup

SHORT_STEP_TOKENS = 16  # on an H100 such a step can take 2 ms, of which launching it takes 1.5
LOAD_SECONDS = 1.0  # between a busy rank's reports of its experts' load
REST_SECONDS = 0.05  # a rank that has had no step for this long reports at once


class Worker:
    def __init__(self, config: EngineConfig, rank: int) -> None:
        self.config, self.rank = config, rank
        self._progress = Progress("Reading the config")

    def progress(self) -> Progress:
        return self._progress

    def open_rendezvous(self, host: str) -> tuple[str, int]:
        """On rank 0 of several: the address to give to every rank's `load`."""
        self._store, address = meeting.open_store(host)
        return address

    def load(self, rendezvous: tuple[str, int] | None = None, host: str = "127.0.0.1") -> Capacity:
        """All ranks call it together. `host` is the address at which the others reach this one."""
        self.platform = platform = choose_platform(self.config)
        group = meeting.join(self.config, self.rank, rendezvous, host, platform)
        with platform.active():
            startup = Startup(self.config, platform, group)
            self.runner, capacity = startup.run(self._report)
        self.mesh, self.expert_load = startup.mesh, follow_load(self.config, startup.mesh, self.runner.model)
        return replace(capacity, short_step_tokens=SHORT_STEP_TOKENS if platform.is_gpu else 0)

    def launch(self, step: Step) -> PendingStep:
        with self.platform.active():
            pending = self.runner.launch(step)
            self.expert_load.follow(step)
        return pending

    def run(self, connect: Callable[[], StepLink]) -> None:
        """Serves steps for ever. While one runs it polls: blocking on the GPU or on the link would starve the other."""
        link, in_flight = connect(), deque[PendingStep]()
        reported = time.monotonic()
        while True:
            if in_flight and in_flight[0].ready():
                result = in_flight.popleft().result()
                if self.mesh.is_last and self.mesh.tensor.rank == 0:
                    link.send(result)
                if time.monotonic() > reported + LOAD_SECONDS or not (in_flight or link.poll(REST_SECONDS)):
                    link.send(self.expert_load.read())
                    reported = time.monotonic()
            elif step := link.receive(wait=not in_flight):
                in_flight.append(self.launch(step))

    def _report(self, progress: Progress) -> None:
        self._progress = progress
