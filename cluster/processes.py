"""Ends actors' processes for certain. `ray.kill` only asks, and returns while they still hold their GPU memory."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import psutil
import ray

EXIT_SECONDS = 30.0  # a process that is stuck in a driver outlives SIGKILL, and the restart must not wait for ever


@dataclass(frozen=True)
class Process:
    node: str
    pid: int
    created: float  # tells it from a later process with the same pid


def process_of(actor: object) -> Process:
    """To be run in the actor."""
    process = psutil.Process()
    return Process(ray.get_runtime_context().get_node_id(), process.pid, process.create_time())


async def end_processes(processes: list[Process]) -> None:
    """Those on a node that is lost or does not answer are left to Ray."""
    here = ray.get_runtime_context().get_node_id()
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    endings = []
    for node in alive & {process.node for process in processes}:
        its_own = [process for process in processes if process.node == node]
        if node == here:  # a task would take a second to start
            endings.append(asyncio.to_thread(end_here, its_own))
        else:
            task = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node})(end_here)
            endings.append(task.remote(its_own))  # type: ignore[arg-type]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*endings, return_exceptions=True), EXIT_SECONDS)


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
