"""Waits on calls to an engine's processes, and puts their failures into words for the user."""

import asyncio
import re
from collections.abc import Awaitable
from typing import Any

from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from moeray.errors import StartupError

# For actors that are called several times a second: Ray's head would keep a record of each call, up to 100,000.
UNRECORDED: dict[str, Any] = {"enable_task_events": False}


class EngineFailure(Exception):
    """One of the engine's processes has ended or hangs."""


class Displaced(Exception):
    """An engine has lost a node while it started, which is no fault of its own."""


async def result(name: str, call: Awaitable[Any]) -> Any:
    """Awaits a Ray call that `name` answers."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, StartupError):
            raise error.cause from None
        raise EngineFailure(f"{name} failed: {error.cause!r}\n{error}") from None
    except RayError as error:
        raise EngineFailure(death(name, error)) from None


def death(name: str, error: RayError) -> str:
    """Ray's last line has the cause, and then a page of guesses. Of a kill for memory, its first line has."""
    if isinstance(error, OutOfMemoryError):
        return f"{name} died\n" + str(error).partition("\n")[0]
    cause = str(error).strip().rpartition("\n")[2].partition(" Some common causes")[0]
    address = re.search(r"\bip: (\S+)", str(error))
    return f"{name} died\n{f'On {address[1]}: ' if address else ''}{cause}"


async def results(calls: dict[str, Any]) -> list[Any]:
    """Awaits Ray calls, keyed by who answers them. The first to fail raises at once."""
    return await asyncio.gather(*(result(name, call) for name, call in calls.items()))


async def first_of(*waits: Awaitable[Any]) -> Any:
    """Returns or raises as the first to end does, and cancels the others."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
