"""Notices an engine that has stopped without dying: a process that is frozen, or a step that never ends."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from moeray.cluster.calls import EngineFailure, first_of

SILENCE_SECONDS = 30.0  # a process answers on a thread of its own, however slow its step is
TICKS = 10  # a wait is counted in parts, so that a pause of the watchdog's own process uses up only one

Ask = Callable[[], Awaitable[object]]


async def watch(ranks: Mapping[str, Ask], stalled_seconds: Callable[[], Awaitable[float]], limit: float) -> None:
    """Ends only by raising `EngineFailure`. `stalled_seconds` asks the scheduler, and `ranks` ask anything."""
    silence = min(limit, SILENCE_SECONDS)

    async def check_steps() -> None:
        if await stalled_seconds() > limit:
            raise EngineFailure(f"no step ended in {limit:g} s; if a step can be that slow, raise --watchdog-seconds")

    asks = {**ranks, "the scheduler": check_steps}
    await first_of(*(keep_asking(name, ask, silence) for name, ask in asks.items()))


async def keep_asking(name: str, ask: Ask, silence: float) -> None:
    async def time_out() -> None:
        for _ in range(TICKS):
            await asyncio.sleep(silence / TICKS)
        raise EngineFailure(f"{name} hung: it gave no answer in {silence:g} s")

    while True:
        await first_of(ask(), time_out())
        await asyncio.sleep(min(1.0, silence / TICKS))
