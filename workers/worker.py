"""One rank of an engine. Ray makes an actor of it; with one rank it also runs without Ray."""

from collections.abc import Callable

from msgspec.structs import replace

from moeray.config import EngineConfig
from moeray.messages import Capacity, Progress, Step, StepLink, StepResult
from moeray.workers.balancing.balancer import follow_load
from moeray.workers.collectives import rendezvous as meeting
from moeray.workers.collectives.nccl import load_nccl
from moeray.workers.hardware import choose_platform
from moeray.workers.loop import StepLoop
from moeray.workers.moving.mover import Mover
from moeray.workers.startup import Startup
from moeray.workers.transfer import Pending

SHORT_STEP_TOKENS = 16  # on an H100 such a step can take 2 ms, of which launching it takes 1.5
LEAST_FETCH_TOKENS = 256  # on a GPU, a step of this many takes about as long as the steps that a fetch waits for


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
        self.mesh, self.expert_load = startup.mesh, follow_load(self.config, startup.mesh, self.runner.model.mixtures)
        self.mover = Mover(self.config, self.runner.kv, self.mesh, host)
        if self.config.kv_offloading_size:
            self._report(Progress("Taking host memory"))
            memory = self.mover.take_host_memory(has_state=capacity.slots > 0)
            capacity = replace(capacity, host_pages=memory.pages, host_slots=memory.slots)
        if platform.is_gpu:
            capacity = replace(capacity, short_step_tokens=SHORT_STEP_TOKENS, least_fetch_tokens=LEAST_FETCH_TOKENS)
        return capacity

    def expect_transfers(self) -> None:
        """After `load`, if prefill and decode are split: what is missing or slow to make shows now."""
        if self.mover.export.device.type == "cuda":
            load_nccl()

    def launch(self, step: Step) -> Pending[StepResult]:
        with self.platform.active():
            pending = self.runner.launch(step)
            self.expert_load.follow(step)
        return pending

    def run(self, connect: Callable[[], StepLink]) -> None:
        """Serves steps for ever."""
        answers = self.mesh.is_last and self.mesh.tensor.rank == 0
        StepLoop(connect(), self.launch, self.mover, self.expert_load.read, answers).run()

    def _report(self, progress: Progress) -> None:
        self._progress = progress
