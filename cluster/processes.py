"""Ends actors' processes for certain. `ray.kill` only asks, and returns while they still hold their GPU memory."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from moeray.cluster.calls import first_of

EXIT_SECONDS = 30.0  # a process that is stuck in a driver outlives SIGKILL, and the restart must not wait for ever
NODE_SECONDS = 120.0  # Ray takes about a minute to give up a node that is silent


@dataclass(frozen=True)
class Process:
    node: str
    pid: int
    created: float  # tells it from a later process with the same pid


def process_of(actor: object) -> Process:
    """To be run in the actor."""
    process = psutil.Process()
    return Process(ray.get_runtime_context().get_node_id(), process.pid, process.create_time())


async def end_processes(processes: list[Process], nodes: set[str]) -> None:
    """Returns when each node has ended its own, or Ray has given the node up: so a restart is not placed on it."""
    endings = [end_on(node, [process for process in processes if process.node == node]) for node in nodes]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*endings, return_exceptions=True), NODE_SECONDS)


async def end_on(node: str, processes: list[Process]) -> None:
    if node == ray.get_runtime_context().get_node_id():  # a task would take a second to start
        return await asyncio.to_thread(end_here, processes)
    task: Any = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node})(end_here)
    while node in live_nodes():
        ending = task.remote(processes)
        try:
            with contextlib.suppress(RayError):  # the node may be dying
                await first_of(ending, until_lost({node}))
                return
        finally:
            ray.cancel(ending)
        await asyncio.sleep(1)


def live_nodes() -> dict[str, dict[str, float]]:
    """Their resources, by id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


async def until_lost(nodes: set[str]) -> None:
    while nodes <= live_nodes().keys():
        await asyncio.sleep(0.5)


def end_here(processes: list[Process]) -> None:
    killed = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (found := psutil.Process(process.pid)).create_time() == process.created:
                found.kill()
                killed.append(found)
    deadline = time.monotonic() + EXIT_SECONDS
    while not all(map(has_ended, killed)) and time.monotonic() < deadline:
        time.sleep(0.01)


def has_ended(process: psutil.Process) -> bool:
    try:
        # The main thread is a zombie before the others have ended, and the last of them frees the memory.
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.NoSuchProcess:
        return True
