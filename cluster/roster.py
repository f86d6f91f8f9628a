"""What a supervisor has heard from its routers, and what it passes on between them. No I/O."""

import time
from collections import deque
from collections.abc import Callable, Mapping

from moeray.cluster.scaling import Load
from moeray.cluster.status import Court, EngineStatus, News, Placed

GONE_SECONDS = 5.0  # a router that has been silent for this long
PLACEMENTS = 4096  # the latest are kept, for routers that ask late


class Roster:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.cursor = 0
        self._clock = clock
        self._heard: dict[str, tuple[float, News]] = {}  # the latest last
        self._placed: deque[tuple[str, Placed]] = deque(maxlen=PLACEMENTS)  # each with its router
        self._court: Court | None = None

    @property
    def routers(self) -> list[News]:
        now = self._clock()
        self._heard = {router: last for router, last in self._heard.items() if now - last[0] < GONE_SECONDS}
        return [news for _, news in self._heard.values()]

    def hear(self, news: News) -> list[Placed]:
        """Returns what other routers have placed since this one last asked."""
        self._heard.pop(news.router, None)
        self._heard[news.router] = (self._clock(), news)
        unseen = [self._placed[index] for index in range(-min(self.cursor - news.cursor, len(self._placed)), 0)]
        self._placed.extend((news.router, placed) for placed in news.placed)
        self.cursor += len(news.placed)
        return [placed for router, placed in unseen if router != news.router]

    def load(self, run: str) -> Load:
        return next((news.loads[run] for news in reversed(self.routers) if run in news.loads), Load())

    def court(self, engines: Mapping[str, EngineStatus]) -> Court | None:
        """A router keeps the court until it has no suspect left. It is on an engine that runs, if any does."""
        asking = [news.router for news in self.routers if news.has_suspects]
        if not asking or not engines:
            self._court = None
        else:
            engine, router = self._court or ("", "")
            best = max(engines, key=lambda name: (engines[name].endpoint is not None, name == engine))
            self._court = Court(best, router if router in asking else asking[0])
        return self._court
