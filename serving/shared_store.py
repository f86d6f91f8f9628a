"""The response store of a server's routers: one actor, which outlives any of them. If it dies, it comes back empty."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from moeray.cluster.calls import UNRECORDED
from moeray.cluster.ray_engine import NAMESPACE, this_node
from moeray.serving.response_store import MemoryStore


class SharedStore:
    """`find` returns the actor. While there is none the store is empty, and a reply does not fail for that."""

    def __init__(self, find: Callable[[], Any]) -> None:
        self._find = find
        self._actor: Any = None

    async def put(self, id: str, record: bytes) -> None:
        await self._call("put", id, record)

    async def get(self, id: str) -> bytes | None:
        return await self._call("get", id)

    async def delete(self, id: str) -> bool:
        return bool(await self._call("delete", id))

    async def _call(self, method: str, *arguments: Any) -> Any:
        for _ in range(2):  # the handle may be that of an actor that has been replaced
            try:
                self._actor = self._actor or await asyncio.to_thread(self._find)
                return await getattr(self._actor, method).remote(*arguments)
            except (RayActorError, OutOfMemoryError, ValueError):  # the last means an unknown name
                self._actor = None
        return None


def named_store(server: str) -> Any:
    """Finds the actor of the server with this name, or starts it: so a server that stores nothing has none."""
    options = {"name": _actor_name(server), "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
    actor: Any = ray.remote(num_cpus=0, label_selector=this_node(), **UNRECORDED)(MemoryStore)
    return actor.options(**options).remote()


def remove_store(server: str) -> None:
    with contextlib.suppress(ValueError):  # there is none
        ray.kill(ray.get_actor(_actor_name(server), namespace=NAMESPACE))


def _actor_name(server: str) -> str:
    return f"{server}/responses"
