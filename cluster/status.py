"""What a supervisor says about its engine, and how to ask."""

from typing import Any

import msgspec

from moeray.cluster.channel import Endpoint
from moeray.messages import Capacity, Progress


class Status(msgspec.Struct, frozen=True):
    """Starting or restarting, unless it has a capacity and an endpoint for routers, or a failure, which is final."""

    progress: Progress = Progress("Starting the workers")
    capacity: Capacity | None = None
    endpoint: Endpoint | None = None
    failure: str | None = None
    crashes: int = 0
    last_crash: str = ""  # its cause

    @property
    def recoveries(self) -> int:
        return self.crashes if self.endpoint else max(self.crashes - 1, 0)


async def status_of(supervisor: Any) -> Status:
    from ray.exceptions import RayActorError

    try:
        return await supervisor.status.remote()
    except RayActorError as error:
        return Status(failure=f"the supervisor died: {error}")
