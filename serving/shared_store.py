"""The response store of a server's router replicas: one actor, which outlives any of them."""

import contextlib
from typing import Any

import ray

from moeray.cluster.ray_engine import NAMESPACE
from moeray.serving.response_store import MemoryStore


class SharedStore:
    """Starts the actor of the server called `name`, or finds it. If the actor dies, it comes back empty."""

    def __init__(self, name: str) -> None:
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(MemoryStore)
        options = actor.options(name=_actor_name(name), namespace=NAMESPACE, lifetime="detached", get_if_exists=True)
        self._actor: Any = options.remote()

    async def put(self, id: str, record: bytes) -> None:
        await self._actor.put.remote(id, record)

    async def get(self, id: str) -> bytes | None:
        return await self._actor.get.remote(id)

    async def delete(self, id: str) -> bool:
        return await self._actor.delete.remote(id)


def remove_store(name: str) -> None:
    with contextlib.suppress(ValueError):  # there is none
        ray.kill(ray.get_actor(_actor_name(name), namespace=NAMESPACE))


def _actor_name(server: str) -> str:
    return f"{server}/responses"
