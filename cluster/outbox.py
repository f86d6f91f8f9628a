"""The news that the scheduler has not yet sent to routers."""

from collections import defaultdict
from collections.abc import Iterable

from moeray.messages import ExpertLoad, Report, Stats, Update


class Outbox:
    def __init__(self) -> None:
        self.updates: defaultdict[bytes, list[Update]] = defaultdict(list)
        self._rank_tokens: list[int] = []
        self._rebalances = 0
        self._reported = Stats()

    def note(self, load: ExpertLoad) -> None:
        self._rank_tokens += [0] * (load.rank + 1 - len(self._rank_tokens))
        self._rank_tokens[load.rank] = load.tokens
        self._rebalances = max(self._rebalances, load.rebalances)

    def with_load(self, stats: Stats) -> Stats:
        """Adds the figures that come from the ranks."""
        stats.rank_tokens, stats.rebalances = self._rank_tokens.copy(), self._rebalances
        return stats

    def reports(self, routers: Iterable[bytes], stats: Stats) -> dict[bytes, Report]:
        """The news since the last call, for each of `routers` that has any."""
        changed, self._reported = stats != self._reported, stats
        updates, self.updates = self.updates, defaultdict(list)
        return {router: Report(updates[router], stats) for router in routers if changed or router in updates}
