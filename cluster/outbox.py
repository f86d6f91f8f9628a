"""The news that the scheduler has not yet sent to routers."""

from collections import defaultdict
from collections.abc import Iterable

from moeray.messages import ExpertLoad, Report, Stats, Update, plain_updates


class Outbox:
    def __init__(self) -> None:
        self.updates: defaultdict[bytes, list[Update]] = defaultdict(list)
        self._rank_tokens: list[int] = []
        self._rebalances = 0
        self._reported = Stats()
        self._step, self._plain = 0, defaultdict[bytes, list[int]](list)

    def fail(self, router: bytes, id: int, cause: str) -> None:
        self.updates[router].append(Update(id, [], "error", error=cause))

    def note(self, load: ExpertLoad) -> None:
        self._rank_tokens += [0] * (load.rank + 1 - len(self._rank_tokens))
        self._rank_tokens[load.rank] = load.tokens
        self._rebalances = max(self._rebalances, load.rebalances)

    def with_load(self, stats: Stats) -> Stats:
        """Adds the figures that come from the ranks."""
        stats.rank_tokens, stats.rebalances = self._rank_tokens.copy(), self._rebalances
        return stats

    def open_step(self, number: int) -> defaultdict[bytes, list[int]]:
        """Where that step's plain tokens go. They come last in a report, so those of an earlier step move ahead."""
        if number != self._step:
            for router, plain in self._plain.items():
                self.updates[router] += plain_updates(plain)
            self._step, self._plain = number, defaultdict(list)
        return self._plain

    def reports(self, routers: Iterable[bytes], stats: Stats) -> dict[bytes, Report]:
        """The news since the last call, for each of `routers` that has any."""
        changed, self._reported = stats != self._reported, stats
        updates, plain = self.updates, self._plain
        self.updates, self._plain = defaultdict(list), defaultdict(list)
        with_news = [router for router in routers if changed or router in updates or router in plain]
        return {router: Report(updates[router], stats, plain[router]) for router in with_news}
