"""The state slots of a model whose layers keep more than pages: one for each run, and the rest for snapshots.

State cannot be cut back to a prefix as pages can. So a prefix hit reaches only as far as a *snapshot*, a copy of some
run's state as it stood at the end of a page. To leave one, the run ends a step there: that place is a *stop*.
"""

from moeray.cluster.ledger import PageLedger
from moeray.cluster.sequence import Run, Sequence
from moeray.messages import Step

GRID_TOKENS = 16_384  # between the stops in a long prompt, each of which may cost it a step


class Snapshots:
    """With no slots, for a model without state, it stands in the way of nothing."""

    def __init__(self, slots: int, page_size: int) -> None:
        self.has_state, self.page_size = slots > 0, page_size
        self.ledger = PageLedger(slots)
        self._unwritten: list[int] = []  # snapshots that the step being built will take at its end

    def open_step(self) -> None:
        self.ledger.release(self._unwritten)
        self._unwritten = []

    def latest(self, sequence: Sequence, pages: int) -> tuple[int, int | None]:
        """How many of its first `pages` it can skip, and the snapshot that lets it."""
        if not self.has_state:
            return pages, None
        for count in range(pages, 0, -1):
            if (snapshot := self.ledger.index.get(sequence.key(count - 1))) is not None:
                return count, snapshot
        return 0, None

    def can_start_from(self, snapshot: int | None) -> bool:
        return not self.has_state or (self.ledger.free > 0 and snapshot not in self._unwritten)

    def start(self, run: Run, snapshot: int | None, matched: int | None) -> None:
        """`matched` is where it parts from an earlier sequence, as others may too. With None it takes no snapshot."""
        if not self.has_state:
            return
        if snapshot is not None:
            self.ledger.touch(snapshot)
        run.slot = self.ledger.allocate()
        if matched is not None:
            end = run.sequence.prompt_length - 1
            places = matched, *(run.sequence.marks or [end]), *range(GRID_TOKENS, end, GRID_TOKENS)
            stops = {min(place, end) // self.page_size * self.page_size for place in places}
            run.stops = sorted(stop for stop in stops if stop > run.computed)

    def take(self, run: Run, step: Step) -> None:
        """If the run reaches its next stop in this step."""
        if run.computed not in run.stops:
            return
        key = run.sequence.key(run.stops.pop(0) // self.page_size - 1)
        if self.ledger.free and not self.ledger.index.has_key(key):
            self._unwritten.append(slot := self.ledger.allocate())
            self.ledger.index.add(key, slot)
            step.snapshots.append((run.slot, slot))

    def release(self, run: Run) -> None:
        """One that draws a single token, at the end of a page, leaves its own slot as a snapshot."""
        if self.has_state:
            pages, rest = divmod(run.computed, self.page_size)
            if not rest and run.computed == run.sequence.prompt_length == run.sequence.max_length - 1:
                self.ledger.index.add(run.sequence.key(pages - 1), run.slot)
            self.ledger.release([run.slot])

    def check(self, runs: list[Run], moving: list[list[int]]) -> None:
        self.ledger.check([self._unwritten, [run.slot for run in runs if self.has_state], *moving])
