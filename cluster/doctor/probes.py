"""The doctor's ranks: placed and ended as an engine's are. No call to them waits for ever."""

import asyncio
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import ray

from moeray.cluster.calls import EngineFailure, result
from moeray.cluster.doctor.transports import LOGGING
from moeray.cluster.engine_actors import EngineActors
from moeray.cluster.placement import rank_bundles, threads_per_rank
from moeray.cluster.processes import live_nodes
from moeray.cluster.worker_class import create_probe
from moeray.config import EngineConfig
from moeray.errors import StartupError

ANSWER_SECONDS = 3.0
NETWORK = "open all TCP ports between the nodes, and on GPUs name their interface in NCCL_SOCKET_IFNAME"


class ProbeActor:
    def __init__(self, config: EngineConfig, rank: int, threads: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._log = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"  # it has no name to leave behind
        os.environ.update(LOGGING, NCCL_DEBUG_FILE=self._log, OMP_NUM_THREADS=str(threads))
        self._probe = create_probe(config, rank, ray.util.get_node_ip_address())

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._probe, method)(*arguments)

    @ray.method(concurrency_group="log")
    def log(self) -> str:
        return Path(self._log).read_text(errors="replace")


def node_names() -> dict[str, str]:
    """By id. Nodes on one host are told apart by the start of it."""
    hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    return {id: host if [*hosts.values()].count(host) == 1 else f"{host}/{id[:6]}" for id, host in hosts.items()}


class Probes(EngineActors):
    def __init__(self, config: EngineConfig, seconds: float) -> None:
        self.seconds, self.waiting = seconds, "Ray did not answer"
        super().__init__(config, 1, lambda progress: setattr(self, "waiting", progress.stage))

    async def spawn(self) -> None:
        try:
            await asyncio.wait_for(self.place(), self.seconds)
        except TimeoutError:
            raise StartupError(f"{self.waiting}; stop what holds them, lower --ranks, or raise --timeout") from None
        config, places, names = self._config, rank_bundles(self.nodes, 1), node_names()
        threads = threads_per_rank([self.nodes[bundle] for bundle in places], live_nodes())
        options = {"num_gpus": config.gpus_per_rank if config.device == "cuda" else 0, "concurrency_groups": {"log": 1}}
        for rank, bundle in enumerate(places):
            self._spawn(ProbeActor, config, rank, threads[rank], bundle=bundle, **options)
        self.hosts = [names[self.nodes[bundle]] for bundle in places]
        self.names = [f"rank {rank} on {host}" for rank, host in enumerate(self.hosts)]
        await self._answers("to start", dict(enumerate(map(self._find_process, self.names, self._actors))))

    async def ask(self, method: str, arguments: dict[int, tuple]) -> list[Any]:
        """Calls a method of `Probe` on some ranks, each with its own arguments."""
        calls = {rank: self._actors[rank].call.remote(method, *own) for rank, own in arguments.items()}
        return await self._answers("to answer", {rank: result(self.names[rank], calls[rank]) for rank in calls})

    async def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return await self.ask(method, dict.fromkeys(range(len(self.names)), arguments))

    async def logs(self) -> list[str | None]:
        """NCCL's, or None for a rank that is silent."""
        calls = [asyncio.wait_for(actor.log.remote(), ANSWER_SECONDS) for actor in self._actors]
        return [log if isinstance(log, str) else None for log in await asyncio.gather(*calls, return_exceptions=True)]

    async def _answers(self, purpose: str, calls: dict[int, Any]) -> list[Any]:
        tasks = {rank: asyncio.ensure_future(call) for rank, call in calls.items()}
        await asyncio.wait(tasks.values(), timeout=self.seconds, return_when=asyncio.FIRST_EXCEPTION)
        if all(task.done() and not task.exception() for task in tasks.values()):
            return [task.result() for task in tasks.values()]
        late = [self.names[rank] for rank, task in tasks.items() if not task.done()]
        await asyncio.wait(tasks.values(), timeout=ANSWER_SECONDS)  # for other ranks' errors
        logs = dict(zip(self.names, await self.logs(), strict=True))
        errors = {self.names[rank]: task.exception() for rank, task in tasks.items() if task.done()}
        for task in tasks.values():
            task.cancel()
        lines = [f"{name}: {error}" for name, error in errors.items() if isinstance(error, StartupError)]
        if crashes := [str(error).partition("\nTraceback")[0] for error in errors.values() if error and not lines]:
            lines = [*crashes, f"Look for the cause in Ray's logs and in dmesg there. If it is a connection, {NETWORK}"]
        elif not lines:
            silent = ", ".join(name for name, log in logs.items() if log is None)
            cause = f"{silent} is frozen or cut off; check its node's load, memory and link" if silent else NETWORK
            lines = [f"hung: {', '.join(late)} failed {purpose} in {self.seconds:g} s; {cause}, or raise --timeout"]
        for name, log in logs.items():
            lines += [f"NCCL, {name}: {warning}" for warning in re.findall("NCCL WARN (.*)", log or "")[-2:]]
        raise EngineFailure("\n".join(lines))
