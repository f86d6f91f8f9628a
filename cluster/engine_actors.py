"""An engine's processes on Ray: the ranks and the scheduler, in a placement group that outlives them."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moeray.cluster.calls import UNRECORDED, Displaced, EngineFailure, death, first_of, result, results
from moeray.cluster.channel import Endpoint
from moeray.cluster.placement import bundles, rank_bundles, shortage, threads_per_rank
from moeray.cluster.processes import Process, end_processes, live_nodes, process_of, until_lost
from moeray.cluster.scheduler_actor import SchedulerActor
from moeray.cluster.watchdog import watch
from moeray.cluster.worker_actor import CONCURRENCY_GROUPS, WorkerActor
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.hub import pinned
from moeray.messages import Capacity, Progress

SCHEDULER = "the scheduler"
DEATH_SECONDS = 0.2

Role = Literal["both", "prefill", "decode"]


class EngineActors:
    def __init__(
        self, config: EngineConfig, all_engines: int, show: Callable[[Progress], None], role: Role = "both"
    ) -> None:
        self._config, self._all_engines, self._show, self._role = config, all_engines, show, role
        self._prefill_engines: list[Endpoint] = []  # as its scheduler was last told
        self._group: PlacementGroup | None = None
        self.nodes: list[str] = []  # of each bundle
        self._workers: dict[str, Any] = {}
        self._scheduler: Any = None
        self._actors: list[Any] = []
        self._processes: list[Process] = []
        self._loops: dict[str, Any] = {}

    async def place(self) -> None:
        """Waits until every rank has its share of the cluster."""
        if self._group and set(self.nodes) <= live_nodes().keys():
            return
        self.release()  # or two engines that each lost a node would each hold half of what the other needs
        self._config = await asyncio.to_thread(pinned, self._config)
        wanted = bundles(self._config, ray.cluster_resources())
        # Settled here: the workers must not take a GPU that Ray has not given them.
        device: Literal["cuda", "cpu"] = "cuda" if "GPU" in wanted[0] else "cpu"
        self._config = msgspec.structs.replace(self._config, device=device)
        group = self._group = ray.util.placement_group(wanted, strategy="PACK")
        began = time.monotonic()
        while (table := ray.util.placement_group_table(group))["state"] != "CREATED":
            if (waited := time.monotonic() - began) > 1:
                self._show(
                    Progress(f"{shortage(wanted, live_nodes().values(), ray.available_resources())} ({waited:.0f} s)")
                )
            await asyncio.sleep(0.5 if waited > 1 else 0.02)
        self.nodes = [table["bundles_to_node_id"][bundle] for bundle in range(len(wanted))]
        self._show(Progress("Starting the workers"))

    def release(self) -> None:
        """Gives its share back to the cluster."""
        if self._group:
            ray.util.remove_placement_group(self._group)
        self._group, self.nodes = None, []

    async def start(self) -> tuple[Capacity, Endpoint]:
        """Returns once the engine can produce a token, with the endpoint for routers."""
        try:
            if started := await first_of(self._start(), until_lost(set(self.nodes))):
                return started
        except EngineFailure:
            await self.stop()  # by its end, Ray has given up a node that was the cause
            if set(self.nodes) <= live_nodes().keys():
                raise
        raise Displaced

    async def _start(self) -> tuple[Capacity, Endpoint]:
        places = rank_bundles(self.nodes, self._config.tensor_parallel_size)
        self._workers = self._spawn_workers(places)
        # Its second thread answers the watchdog.
        self._scheduler = self._spawn(SchedulerActor, self._config, bundle=places[0], max_concurrency=2)
        await asyncio.gather(*map(self._find_process, [*self._workers, SCHEDULER], self._actors))
        self._prefill_engines = []
        capacity, store = await self._load()
        for_routers, for_ranks = await result(SCHEDULER, self._scheduler.endpoints.remote())
        self._loops = {name: worker.run.remote(for_ranks) for name, worker in self._workers.items()}
        await first_of(results(self._loops), result(SCHEDULER, self._scheduler.meet_ranks.remote()))
        self._loops[SCHEDULER] = self._scheduler.run.remote(capacity, store if self._role == "prefill" else None)
        return capacity, for_routers

    def use_prefill_engines(self, endpoints: list[Endpoint]) -> None:
        """While it runs."""
        if endpoints != self._prefill_engines:
            self._scheduler.use_prefill_engines.remote(endpoints)
            self._prefill_engines = endpoints

    async def failure(self) -> str:
        """Waits until a process ends or hangs, and says which."""

        async def ask(name: str, method: Any) -> Any:
            return await result(name, method.remote())

        ranks = {name: functools.partial(ask, name, worker.progress) for name, worker in self._workers.items()}
        stalled_seconds = functools.partial(ask, SCHEDULER, self._scheduler.stalled_seconds)
        try:
            await first_of(results(self._loops), watch(ranks, stalled_seconds, self._config.watchdog_seconds))
        except (EngineFailure, StartupError) as error:
            return await self._death() or str(error)
        return "the engine's loops ended"

    async def stop(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
        await end_processes(self._processes, set(self.nodes))
        self._processes = []

    async def _death(self) -> str | None:
        """The others raise when a process dies, and Ray may hear of that first."""

        async def died(name: str, loop: Any) -> str | None:
            try:
                await asyncio.wait_for(loop, DEATH_SECONDS)
            except (RayActorError, OutOfMemoryError) as error:
                return death(name, error)
            except (RayError, TimeoutError):
                pass
            return None

        for found in asyncio.as_completed([died(name, loop) for name, loop in self._loops.items()]):
            if cause := await found:
                return cause
        return None

    async def _find_process(self, name: str, actor: Any) -> None:
        self._processes.append(await result(name, actor.__ray_call__.remote(process_of)))

    def _spawn_workers(self, places: list[int]) -> dict[str, Any]:
        config, nodes = self._config, live_nodes()
        if not set(self.nodes) <= nodes.keys():
            raise Displaced
        threads = threads_per_rank([self.nodes[bundle] for bundle in places], nodes, self._all_engines)
        gpus = config.gpus_per_rank if config.device == "cuda" else 0
        options = {"num_gpus": gpus, "concurrency_groups": CONCURRENCY_GROUPS}
        return {
            f"rank {rank}": self._spawn(WorkerActor, config, rank, threads[rank], bundle=bundle, **options)
            for rank, bundle in enumerate(places)
        }

    def _spawn(self, actor_class: type, *arguments: Any, bundle: int, **options: Any) -> Any:
        assert self._group
        strategy = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=bundle)
        options |= UNRECORDED
        actor: Any = ray.remote(num_cpus=0, scheduling_strategy=strategy, **options)(actor_class).remote(*arguments)
        self._actors.append(actor)
        return actor

    async def _load(self) -> tuple[Capacity, tuple[str, int] | None]:
        """With the address at which its ranks meet each other, and those of decode engines."""
        first = self._workers["rank 0"]

        async def show_progress() -> None:
            while True:
                self._show(await result("rank 0", first.progress.remote()))
                await asyncio.sleep(0.2)

        several, split = len(self._workers) > 1, self._role != "both"
        store = await result("rank 0", first.open_rendezvous.remote()) if several or split else None
        loads = {name: worker.load.remote(store if several else None, split) for name, worker in self._workers.items()}
        return (await first_of(results(loads), show_progress()))[0], store
