"""The actor that owns an engine. It places the ranks, starts them and the scheduler, and watches them all.

Ray ends the actors and the placement group that an actor made when it dies, so to kill this one frees everything.
"""

import asyncio
import time
from typing import Any

import msgspec
import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moeray.cluster.placement import rank_bundle, threads_per_rank
from moeray.cluster.scheduler_actor import SchedulerActor
from moeray.cluster.status import Status
from moeray.cluster.worker_actor import CONCURRENCY_GROUPS, WorkerActor
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.messages import Capacity, Progress


class EngineFailure(Exception):
    """One of the engine's processes has ended."""


class Supervisor:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._status = Status()
        self._actors: list[Any] = []
        self._life = asyncio.get_running_loop().create_task(self._live())

    async def status(self) -> Status:
        return self._status

    async def _live(self) -> None:
        try:
            await self._run_engine(await self._place())
        except (StartupError, EngineFailure) as error:
            self._status = Status(failure=str(error))
        except Exception as error:
            self._status = Status(failure=f"the supervisor failed: {error!r}")
            raise
        finally:
            # Ranks cannot go on without one another, and routers learn of the failure by losing the scheduler.
            while self._actors:
                ray.kill(self._actors.pop())

    async def _place(self) -> PlacementGroup:
        bundle = rank_bundle(self._config, ray.cluster_resources())
        if "CPU" in bundle:  # the workers must not take a GPU that Ray has not given them
            self._config = msgspec.structs.replace(self._config, device="cpu")
        group = ray.util.placement_group([bundle] * self._config.ranks, strategy="PACK")
        [(resource, amount)] = bundle.items()
        began = time.monotonic()
        while not await asyncio.to_thread(group.wait, 1):
            free = ray.available_resources().get(resource, 0)
            wanted = f"{self._config.ranks} x {amount:g} {resource}"
            waited = time.monotonic() - began
            self._status = Status(Progress(f"Waiting for {wanted}: the cluster has {free:g} free ({waited:.0f} s)"))
        self._status = Status()
        return group

    async def _run_engine(self, group: PlacementGroup) -> None:
        """One life of the engine's processes. It ends by raising why."""
        workers = self._spawn_workers(group)
        scheduler = self._spawn(SchedulerActor, self._config, group=group, rank=0)
        capacity = await self._load(workers)
        [(for_routers, for_ranks)] = await results({"the scheduler": scheduler.endpoints.remote()})
        loops = {name: worker.run.remote(for_ranks) for name, worker in workers.items()}
        loops["the scheduler"] = scheduler.run.remote(capacity)
        self._status = Status(Progress("Ready"), capacity, for_routers)
        await results(loops)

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

    async def _load(self, workers: dict[str, Any]) -> Capacity:
        first = workers["rank 0"]
        rendezvous = None
        if len(workers) > 1:
            [rendezvous] = await results({"rank 0": first.open_rendezvous.remote()})
        loading = asyncio.create_task(
            results({name: worker.load.remote(rendezvous) for name, worker in workers.items()})
        )
        while not loading.done():
            [progress] = await results({"rank 0": first.progress.remote()})
            self._status = Status(progress)
            await asyncio.wait([loading], timeout=0.2)
        return loading.result()[0]


async def results(calls: dict[str, Any]) -> list[Any]:
    """Awaits Ray calls, keyed by who answers them. The first to fail raises at once, in words for the user."""

    async def result(name: str, call: Any) -> Any:
        try:
            return await call
        except RayTaskError as error:
            if isinstance(error.cause, StartupError):
                raise error.cause from None
            raise EngineFailure(f"{name} failed: {error.cause!r}\n{error.traceback_str}") from None
        except RayActorError as error:
            raise EngineFailure(f"{name} died: {error}") from None

    return await asyncio.gather(*(result(name, call) for name, call in calls.items()))
