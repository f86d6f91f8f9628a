"""What a supervisor says about its engine, and how to ask."""

from typing import Any

import msgspec

from moeray.cluster.channel import Endpoint
from moeray.messages import Capacity, Progress


class Status(msgspec.Struct, frozen=True):
    """Starting, until it has a capacity and an endpoint for routers, or a failure."""

    progress: Progress = Progress("Starting the workers")
    capacity: Capacity | None = None
    endpoint: Endpoint | None = None
    failure: str | None = None


async def status_of(supervisor: Any) -> Status:
    from ray.exceptions import RayActorError

    try:
        return await supervisor.status.remote()
    except RayActorError as error:
        return Status(failure=f"the supervisor died: {error}")
