"""Puts what becomes of engines into lines for an operator. No I/O."""

import math
from collections.abc import Iterator, Mapping

from moeray.cluster.status import EngineStatus

REMINDER_SECONDS = 30  # between lines about an engine that waits for the cluster


class Narrator:
    """Engines are keyed by what people are to call them."""

    def __init__(self, engines: Mapping[str, EngineStatus]) -> None:
        self._seen = engines
        self._reminded_at: dict[str, float] = {}

    def lines(self, engines: Mapping[str, EngineStatus], now: float) -> list[str]:
        lines = [f"{name} has been removed." for name in self._seen.keys() - engines.keys()]
        for name, engine in engines.items():
            lines += [f"{name} {news}" for news in changes(self._seen.get(name), engine)]
            waiting = engine.progress.stage.startswith("Waiting")
            if waiting and now > self._reminded_at.get(name, -math.inf) + REMINDER_SECONDS:
                self._reminded_at[name] = now
                lines.append(f"{name}: {engine.progress.stage}")
        self._seen = engines
        return lines


def changes(before: EngineStatus | None, engine: EngineStatus) -> Iterator[str]:
    if before is None:
        before = EngineStatus()
        yield "is being added, for the queue."
    if engine.crashed_run != before.crashed_run:
        yield f"is restarting, and its requests go on elsewhere or wait for it: {engine.crash}"
    if engine.failure and not before.failure:
        yield f"does not start: {engine.failure}"
    if engine.run and engine.run != before.run:
        yield "has recovered." if engine.crashed_run else "is ready."
