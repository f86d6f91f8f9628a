"""An engine's processes on Ray: the ranks and the scheduler, in one placement group that outlives them."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any

import msgspec
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moeray.cluster.calls import EngineFailure, first_of, result, results
from moeray.cluster.channel import Endpoint
from moeray.cluster.placement import rank_bundle, threads_per_rank
from moeray.cluster.processes import Process, end_processes, process_of
from moeray.cluster.scheduler_actor import SchedulerActor
from moeray.cluster.watchdog import watch
from moeray.cluster.worker_actor import CONCURRENCY_GROUPS, WorkerActor
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.messages import Capacity, Progress

SCHEDULER = "the scheduler"


class EngineActors:
    def __init__(self, config: EngineConfig, show: Callable[[Progress], None]) -> None:
        self._bundle = rank_bundle(config, ray.cluster_resources())
        # The workers must not take a GPU that Ray has not given them.
        self._config = msgspec.structs.replace(config, device="cpu") if "CPU" in self._bundle else config
        self._show = show
        self._group = ray.util.placement_group([self._bundle] * config.ranks, strategy="PACK")
        self._workers: dict[str, Any] = {}
        self._scheduler: Any = None
        self._actors: list[Any] = []
        self._processes: list[Process] = []
        self._loops: dict[str, Any] = {}

    async def place(self) -> None:
        """Waits until every rank has its share of the cluster. Ray places the shares of a lost node again."""
        [(resource, amount)] = self._bundle.items()
        began = time.monotonic()
        while ray.util.placement_group_table(self._group)["state"] != "CREATED":
            if (waited := time.monotonic() - began) > 1:
                free = ray.available_resources().get(resource, 0)
                wanted = f"{self._config.ranks} x {amount:g} {resource}"
                self._show(Progress(f"Waiting for {wanted}: the cluster has {free:g} free ({waited:.0f} s)"))
            await asyncio.sleep(1 if waited > 1 else 0.05)
        self._show(Progress("Starting the workers"))

    async def start(self) -> tuple[Capacity, Endpoint]:
        """Returns once the engine can produce a token, with the endpoint for routers."""
        self._workers = self._spawn_workers(self._group)
        # Its second thread answers the watchdog.
        self._scheduler = self._spawn(SchedulerActor, self._config, group=self._group, rank=0, max_concurrency=2)
        await asyncio.gather(*map(self._find_process, [*self._workers, SCHEDULER], self._actors))
        capacity = await self._load()
        for_routers, for_ranks = await result(SCHEDULER, self._scheduler.endpoints.remote())
        self._loops = {name: worker.run.remote(for_ranks) for name, worker in self._workers.items()}
        await first_of(results(self._loops), result(SCHEDULER, self._scheduler.meet_ranks.remote()))
        self._loops[SCHEDULER] = self._scheduler.run.remote(capacity)
        return capacity, for_routers

    async def failure(self) -> str:
        """Waits until a process ends or hangs, and says which."""

        async def ask(name: str, method: Any) -> Any:
            return await result(name, method.remote())

        ranks = {name: functools.partial(ask, name, worker.progress) for name, worker in self._workers.items()}
        stalled_seconds = functools.partial(ask, SCHEDULER, self._scheduler.stalled_seconds)
        try:
            await first_of(results(self._loops), watch(ranks, stalled_seconds, self._config.watchdog_seconds))
        except (EngineFailure, StartupError) as error:
            return str(error)
        return "the engine's loops ended"

    async def stop(self) -> None:
        processes, self._processes = self._processes, []
        while self._actors:
            ray.kill(self._actors.pop())
        await end_processes(processes)

    async def _find_process(self, name: str, actor: Any) -> None:
        self._processes.append(await result(name, actor.__ray_call__.remote(process_of)))

    def _spawn_workers(self, group: PlacementGroup) -> dict[str, Any]:
        placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
        cores = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
        threads = threads_per_rank([placed[rank] for rank in range(self._config.ranks)], cores)
        workers = {}
        for rank, bundle in enumerate(group.bundle_specs):
            options = {"num_gpus": bundle.get("GPU", 0), "concurrency_groups": CONCURRENCY_GROUPS}
            workers[f"rank {rank}"] = self._spawn(
                WorkerActor, self._config, rank, threads[rank], group=group, rank=rank, **options
            )
        return workers

    def _spawn(self, actor_class: type, *arguments: Any, group: PlacementGroup, rank: int, **options: Any) -> Any:
        """Starts an actor in the bundle of `rank`."""
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank)
        actor: Any = ray.remote(num_cpus=0, scheduling_strategy=strategy, **options)(actor_class).remote(*arguments)
        self._actors.append(actor)
        return actor

    async def _load(self) -> Capacity:
        first = self._workers["rank 0"]

        async def show_progress() -> None:
            while True:
                self._show(await result("rank 0", first.progress.remote()))
                await asyncio.sleep(0.2)

        rendezvous = await result("rank 0", first.open_rendezvous.remote()) if len(self._workers) > 1 else None
        loads = results({name: worker.load.remote(rendezvous) for name, worker in self._workers.items()})
        return (await first_of(loads, show_progress()))[0]
