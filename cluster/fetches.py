"""Brings the start of a waiting sequence into the prefix cache: from host memory, or else from a prefill engine.

A fetch takes all the pages that the sequence will need, fills those that it can, and frees them again. The sequence
has waited in the queue meanwhile, and is admitted with a prefix hit like any other.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from moeray.cluster.sequence import Sequence
from moeray.cluster.shelf import Shelf
from moeray.messages import Capacity, Spill, Stats, Swap

if TYPE_CHECKING:
    from moeray.cluster.cache import Cache


class Prefix(NamedTuple):
    """The start of a sequence, by name."""

    pages: list[bytes]
    state: bytes | None
    tokens: int


class Claim:
    """What a fetch holds on one shelf: a place for each key, and `spare` more. With `anew`, none is a cached one."""

    def __init__(self, shelf: Shelf, keys: list[bytes], spare: int = 0, anew: bool = False) -> None:
        self.shelf, self.keys = shelf, keys
        found = [None if anew else shelf.device.index.get(key) for key in keys]
        self.missing = [number for number, place in enumerate(found) if place is None]
        self._sources = {number: shelf.host.index.get(keys[number]) for number in self.missing}
        shelf.device.share([place for place in found if place is not None])
        shelf.host.share(read := [copy for copy in self._sources.values() if copy is not None])
        with shelf.apart() as self._evicted:
            self.places = [shelf.device.allocate() if place is None else place for place in found + [None] * spare]
        self.copies = read + list(self._evicted)[::-1]  # on the host

    def swaps(self, loading: bool) -> list[Swap]:
        saves = {place: copy for copy, place in self._evicted.items()}
        loads = {self.places[number]: copy for number, copy in self._sources.items() if loading}
        return [(place, saves.get(place), loads.get(place)) for place in saves | loads]

    def release_copies(self) -> None:
        self.shelf.host.release(self.copies)
        self.copies = []

    def release(self, filled: list[bytes]) -> None:
        """The first places now hold what the keys in `filled` name."""
        for number in self.missing:
            if number < len(filled):
                self.shelf.device.index.add(filled[number], self.places[number])
        self.shelf.device.release(self.places)


@dataclass(eq=False)
class Fetch:
    sequence: Sequence
    pages: Claim
    state: Claim
    known: int  # tokens that the sequence could skip without it
    waiting: set[Sequence] = field(default_factory=set)  # any that starts alike waits for it too
    on_abandoned: Callable[[], None] = lambda: None

    @property
    def wanted(self) -> list[bytes]:
        return [claim.keys[number] for claim in (self.pages, self.state) for number in claim.missing]


class Fetches:
    def __init__(self, cache: "Cache", capacity: Capacity, stats: Stats) -> None:
        self.cache, self.stats, self._least = cache, stats, capacity.least_fetch_tokens
        self.pages = Shelf(cache.ledger, capacity.host_pages)
        self.states = Shelf(cache.snapshots.ledger, capacity.host_slots)
        self.spills = capacity.host_pages > 0
        # Set on a decode engine: whether a sequence's prompt can go to a prefill engine, and what sends it there.
        self.can_ask: Callable[[Sequence], bool] = lambda sequence: False
        self.ask: Callable[[Fetch], None]
        self.open: set[Fetch] = set()
        self.awaited: dict[Sequence, Fetch] = {}
        self._coming: dict[bytes, Fetch] = {}

    def awaits(self, sequence: Sequence, running: int) -> bool:
        """Starts a fetch if that beats computing, and there is room."""
        if sequence not in self.awaited and (self.spills or self.can_ask(sequence)):
            known = self.cache.find(sequence).tokens
            if (enough := known + self._least) > len(sequence.tokens):
                return False
            prefix = self.on_host(sequence)
            if not (loading := prefix.tokens >= enough) and self.can_ask(sequence):
                prefix = self.prefix(list(sequence.reusable_keys()))
            if prefix.tokens >= enough and (fetch := self._claim(sequence, prefix, known, running, loading)):
                self._spill(fetch, loading, lambda: self._restored(fetch, prefix) if loading else self.ask(fetch))
        return sequence in self.awaited

    def leave(self, sequence: Sequence) -> None:
        if fetch := self.awaited.pop(sequence, None):
            fetch.waiting.remove(sequence)
            if not fetch.waiting:
                fetch.on_abandoned()

    def end(self, fetch: Fetch, filled: Prefix) -> None:
        fetch.pages.release(filled.pages)
        fetch.state.release([filled.state] if filled.state else [])
        self.open.remove(fetch)
        for key in fetch.wanted:
            self._coming.pop(key, None)
        for sequence in fetch.waiting:
            del self.awaited[sequence]

    def prefix(self, keys: list[bytes]) -> Prefix:
        """Those full pages, with the snapshot at their end if the model has state."""
        state = keys[-1] if keys and self.cache.snapshots.has_state else None
        return Prefix(keys, state, len(keys) * self.cache.page_size)

    def evictions(self) -> Spill | None:
        """Of what the step being built will overwrite."""
        if not (self.pages.leaving or self.states.leaving):
            return None
        swaps: list[list[Swap]] = []
        for shelf in self.pages, self.states:
            swaps.append([(place, copy, None) for copy, place in shelf.leaving.items()])
            shelf.leaving = {}
        return self._counted(Spill(None, *swaps))

    def on_host(self, sequence: Sequence) -> Prefix:
        """The longest start that the device and the host have between them."""
        parked = self.cache.parked.get(sequence)
        if parked and parked.state and self.states.has(parked.state) and all(map(self.pages.has, parked.pages)):
            return parked
        keys = list(itertools.takewhile(self.pages.has, sequence.reusable_keys()))
        while keys and self.cache.snapshots.has_state and not self.states.has(keys[-1]):
            keys.pop()
        return self.prefix(keys)

    def _claim(self, sequence: Sequence, prefix: Prefix, known: int, running: int, loading: bool) -> Fetch | None:
        """A new fetch, unless there is no room, or the sequence can wait for one that has begun."""
        states, index = [prefix.state] if prefix.state else [], self.cache.ledger.index
        new, fetch = None, next(filter(None, map(self._coming.get, prefix.pages + states)), None)
        present = [page for page in map(index.get, prefix.pages) if page is not None]
        if not fetch and self.cache.fits(sequence, present, running) and self.cache.snapshots.can_start_from(None):
            pages = Claim(self.pages, prefix.pages, self.cache.pages_for(len(sequence.tokens)) - len(prefix.pages))
            state = Claim(self.states, states, anew=not loading)  # a prefill engine may send an earlier one, or fail
            self.open.add(new := (fetch := Fetch(sequence, pages, state, known)))
            self._coming |= dict.fromkeys(fetch.wanted, fetch)
        if fetch:
            fetch.waiting.add(sequence)
            self.awaited[sequence] = fetch
        return new

    def _spill(self, fetch: Fetch, loading: bool, then: Callable[[], None]) -> None:
        def ended(error: str | None = None) -> None:
            fetch.pages.release_copies()
            fetch.state.release_copies()
            then()

        if any(swaps := (fetch.pages.swaps(loading), fetch.state.swaps(loading))):
            self.cache.moves.unsent.append(self._counted(Spill(self.cache.moves.number(ended), *swaps)))
        else:
            ended()

    def _restored(self, fetch: Fetch, prefix: Prefix) -> None:
        self.stats.restored_tokens += prefix.tokens - fetch.known
        self.end(fetch, prefix)

    def _counted(self, spill: Spill) -> Spill:
        self.stats.spilled_tokens += self.cache.page_size * sum(copy is not None for _, copy, _ in spill.pages)
        return spill
