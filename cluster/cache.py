"""What each sequence holds of the workers' memory, and what is kept there for the sequences to come."""

import secrets
import time
from typing import NamedTuple

from msgspec.structs import replace

from moeray.cluster.fetches import Fetches, Prefix
from moeray.cluster.ledger import PageLedger
from moeray.cluster.moves import Moves
from moeray.cluster.sequence import Run, Sequence
from moeray.cluster.snapshots import Snapshots
from moeray.cluster.steps import StepsInFlight
from moeray.messages import Admission, Capacity, Move, PageGrant, Stats, Step


class Hit(NamedTuple):
    """The start of a sequence that need not be computed."""

    pages: list[int]
    tokens: int
    matched: int  # tokens whose pages were found; a model with state can use them only up to a snapshot
    snapshot: int | None = None

    @property
    def slots(self) -> list[int]:
        return [] if self.snapshot is None else [self.snapshot]


class Cache:
    def __init__(self, capacity: Capacity, prefix_caching: bool, stats: Stats) -> None:
        self.page_size, self.prefix_caching, self._stats = capacity.page_size, prefix_caching, stats
        self.ledger = PageLedger(capacity.pages)
        self.snapshots = Snapshots(capacity.slots, capacity.page_size)
        self.moves, self.fetches = Moves(), Fetches(self, capacity, stats)
        self._parks = capacity.host_slots > 0
        self.parked: dict[Sequence, Prefix] = {}
        self._lent: list[Hit] = []

    def find(self, sequence: Sequence) -> Hit:
        if (parked := self.parked.get(sequence)) and parked.state:
            pages, snapshot = self.ledger.index.match(parked.pages), self.snapshots.ledger.index.get(parked.state)
            if len(pages) == len(parked.pages) and snapshot is not None:
                return Hit(pages, parked.tokens, parked.tokens, snapshot)
        pages = self.ledger.index.match(sequence.reusable_keys()) if self.prefix_caching else []
        usable, snapshot = self.snapshots.latest(sequence, len(pages))
        return Hit(pages[:usable], usable * self.page_size, len(pages) * self.page_size, snapshot)

    def within_reach(self, sequence: Sequence) -> int:
        """Its first tokens that the device and the host have between them."""
        return (self.fetches.on_host(sequence) if self.fetches.spills else self.find(sequence)).tokens

    def awaits(self, sequence: Sequence, running: int) -> bool:
        """Whether more of its start is on the way, from the host or a prefill engine. It may send for that now."""
        return self.fetches.awaits(sequence, running)

    def has_room(self, sequence: Sequence, hit: Hit, running: int) -> bool:
        if sequence in self.fetches.awaited:
            return True
        return self.fits(sequence, hit.pages, running) and self.snapshots.can_start_from(hit.snapshot)

    def fits(self, sequence: Sequence, cached: list[int], running: int) -> bool:
        needed = self.pages_for(len(sequence.tokens)) - len(cached) + self.ledger.free_among(cached)
        # Room for the others to grow. Half a page each cut recomputation from 83k tokens to 15k, in arrival order, in
        # benchmarks/scheduler.py; a whole page each left steps emptier and cost 2%.
        headroom = (running + 1) // 2
        return needed + headroom <= self.ledger.free

    def start(self, sequence: Sequence, hit: Hit, row: int, step: Step) -> Run:
        """Gives it pages for all the tokens that it knows, so a prompt never runs out half-way."""
        self.ledger.share(hit.pages)
        self._unpark(sequence)
        run = Run(sequence, row, hit.pages.copy(), len(sequence.tokens), hit.tokens, hit.tokens // self.page_size)
        run.pages += [self.ledger.allocate() for _ in range(len(run.pages), self.pages_for(run.known))]
        self.snapshots.start(run, hit.snapshot, hit.matched if self.prefix_caching else None)
        step.grants.append(PageGrant(row, 0, run.pages.copy()))
        media = [replace(own, pixels=b"") if own.start + own.length <= hit.tokens else own for own in sequence.media]
        step.admissions.append(
            Admission(
                row, sequence.tokens.tolist(), sequence.prompt_length, run.computed, sequence.sampling,
                run.slot, hit.snapshot, media,
            )
        )  # fmt: skip
        if sequence.cached_tokens is None:
            self._count_first_start(sequence, hit)
        return run

    def grow(self, run: Run, tokens: int, step: Step) -> bool:
        """Gives it pages for `tokens` in all, or none and returns false."""
        if tokens > len(run.pages) * self.page_size:
            if (missing := self.pages_for(tokens) - len(run.pages)) > self.ledger.free:
                return False
            step.grants.append(PageGrant(run.row, len(run.pages), [self.ledger.allocate() for _ in range(missing)]))
            run.pages += step.grants[-1].pages
        return True

    def open_step(self) -> None:
        self.snapshots.open_step()

    def offer(self, run: Run, step: Step) -> None:
        """For a run that has filled a page: what it will have computed after this step is for others to share."""
        self._index(run)
        self.snapshots.take(run, step)

    def release(self, run: Run) -> None:
        self._index(run)
        self.ledger.release(run.pages)
        self.snapshots.release(run)

    def can_preempt(self, run: Run, in_flight: StepsInFlight) -> bool:
        """One that is to be parked must first rest: its state is ahead of its tokens until its steps have ended."""
        return not (self._parks and in_flight.have(run.row))

    def park(self, run: Run) -> None:
        """For a preempted run, just released, of which no step is in flight. It can go on from exactly there.

        Its state and its last page join the cache under a key of its own. Without state, full pages are enough.
        """
        if self._parks:
            key, tokens = secrets.token_bytes(32), min(run.computed, len(run.sequence.tokens) - 1)
            keys = list(map(run.sequence.key, range(tokens // self.page_size)))
            if tokens % self.page_size:
                self.ledger.index.add(key, run.pages[len(keys)])
                keys.append(key)
            self.snapshots.ledger.index.add(key, run.slot)
            self.snapshots.ledger.touch(run.slot)
            self.parked[run.sequence] = Prefix(keys, key, tokens)

    def leave(self, sequence: Sequence) -> None:
        """For a sequence that is removed from the queue."""
        self.fetches.leave(sequence)
        self._unpark(sequence)

    def lend(self, hit: Hit) -> None:
        """Holds it while it is sent to another engine."""
        self._lent.append(hit)
        self.ledger.share(hit.pages)
        self.snapshots.ledger.share(hit.slots)

    def take_back(self, hit: Hit) -> None:
        self._lent.remove(hit)
        self.ledger.release(hit.pages)
        self.snapshots.ledger.release(hit.slots)

    def around(self, step: Step | None) -> list[Step | Move]:
        """What the ranks are to get after a call of `schedule`. A move may overwrite what the step still reads."""
        moves, self.moves.unsent = self.moves.unsent, []
        orders: list[Step | Move | None] = [self.fetches.evictions(), step, *moves]
        return [order for order in orders if order]

    def forget(self, run: Run) -> None:
        """For a run that failed: what it computed may hold the cause."""
        for page in run.pages:
            self.ledger.index.discard(page)
        for key in map(run.sequence.key, range(run.indexed)):
            self.fetches.pages.discard(key)
            self.fetches.states.discard(key)

    def check(self, runs: list[Run]) -> None:
        pages, states = [fetch.pages for fetch in self.fetches.open], [fetch.state for fetch in self.fetches.open]
        tables = [run.pages for run in runs] + [hit.pages for hit in self._lent]
        self.ledger.check(tables + [claim.places for claim in pages])
        self.snapshots.check(runs, [hit.slots for hit in self._lent] + [claim.places for claim in states])
        self.fetches.pages.host.check(claim.copies for claim in pages)
        self.fetches.states.host.check(claim.copies for claim in states)

    def _count_first_start(self, sequence: Sequence, hit: Hit) -> None:
        sequence.cached_tokens = min(max(hit.tokens - sequence.prefilled, 0), sequence.prompt_length)
        sequence.queue_seconds = time.perf_counter() - sequence.arrived
        self._stats.prompt_tokens += sequence.prompt_length
        self._stats.prefix_queried_tokens += sequence.prompt_length if self.prefix_caching else 0
        self._stats.prefix_hit_tokens += sequence.cached_tokens

    def _index(self, run: Run) -> None:
        """Its newly full pages, as far as the scheduler has seen their tokens."""
        full = min(run.computed, len(run.sequence.tokens)) // self.page_size
        if self.prefix_caching:
            for number in range(run.indexed, full):
                self.ledger.index.add(run.sequence.key(number), run.pages[number])
        run.indexed = full

    def _unpark(self, sequence: Sequence) -> None:
        if (parked := self.parked.pop(sequence, None)) and parked.state:
            self.fetches.pages.discard(parked.state)
            self.fetches.states.discard(parked.state)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
