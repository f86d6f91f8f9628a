"""The real scheduler over real ranks, with spills and with arrivals over time. A seed settles the order of events."""

import contextlib
from collections import defaultdict, deque, namedtuple
from unittest import mock

from msgspec.structs import replace

from moeray.cluster.groups import Groups
from moeray.cluster.moves import next_orders
from moeray.errors import StartupError
from moeray.messages import Cancel, ExpertLoad, Moved, Step
from moeray.workers.layers import context_parallel
from moeray.workers.layers.v4 import lending
from tests.cluster.scheduling import force_lengths
from tests.workers import ranks
from tests.workers.combinations.thrift import remembering_weights

MOST_TURNS = 5000
# What a rank did. `fp8_group` is how many values shared a scale in the tokens that it sent to experts, if any did.
Record = namedtuple("Record", ["rebalances", "replays", "loans", "fp8_group"])


def _serve(pipe, rank, address, config):
    """Returns its refusal, or at the end its `Record`."""
    lend = mock.Mock(wraps=context_parallel.broadcast)
    with (
        mock.patch.object(context_parallel, "broadcast", lend),
        mock.patch.object(lending, "broadcast", lend),
        contextlib.nullcontext() if config.enable_eplb else remembering_weights({}),
    ):
        try:
            load, replays, _ = ranks._serve(pipe, rank, address, config)
        except StartupError as refusal:
            return refusal
    worker = ranks.KEPT[-1] if ranks.ON_GPU else ranks.KEPT.pop()
    groups = [layer.format.fp8_group for layer in worker.runner.model.mixtures if layer.dispatches]
    return Record(load.rebalances, replays, lend.call_count, max(groups, default=0))


class Engine:
    """Starts when made, or raises the ranks' refusal. After its `with` it has each rank's `records`."""

    def __init__(self, pool, config, rng):
        self.pool, self.config, self.rng, self.ranks = pool, config, rng, range(config.ranks)
        pool.start(_serve, config.ranks, config)
        capacity, *others = pool.gather(config.ranks)
        assert all(repr(other) == repr(capacity) for other in others), "the ranks disagree"
        if isinstance(capacity, StartupError):
            raise capacity
        groups = config.data_parallel_size
        # So that short prompts are fetched on a GPU too, and snapshots compete for their slots.
        slots = min(capacity.slots, capacity.max_num_seqs + 3 * groups)
        self.capacity = replace(capacity, least_fetch_tokens=1, slots=slots)
        self.scheduler = Groups(self.capacity, groups, config.enable_prefix_caching)
        force_lengths(self.scheduler, capacity, rng)
        self.results, self.moved = ([deque() for _ in range(groups)] for _ in "ab")
        self.in_flight = self.moving = 0
        self.updates = defaultdict(list)

    def __enter__(self):
        return self

    def __exit__(self, error, *details):
        if error:  # its ranks may be in the middle of a step
            return self.pool.close()
        self.records = self.pool.stop(self.config.ranks)

    def run(self, submits, cancelled=()):
        """They arrive over a few steps. Those that are also in `cancelled` end early, whatever they are doing."""
        rng, scheduler, due = self.rng, self.scheduler, defaultdict(list)
        for submit in submits:
            due[turn := rng.randrange(len(submits))].append(submit)
            if submit in cancelled:
                due[turn + rng.randint(1, 12)].append(Cancel(submit.id))
        for turn in range(MOST_TURNS):
            scheduler.take(b"", due.pop(turn, []))
            self._send()
            if self.moving and (not self.in_flight or rng.random() < 0.5):
                self._end_moves()
            elif self.in_flight:
                self._end_step()
            elif not due:
                break
            scheduler.check()
        assert scheduler.idle, "the scheduler makes no progress"
        assert sum(group.cache.ledger.free for group in scheduler.groups) == self.capacity.pages, "pages have leaked"

    def output(self, submit):
        return submit.output + [token for update in self.updates[submit.id] for token in update.tokens]

    def _send(self):
        while orders := next_orders(self.scheduler):
            for group, order in orders:
                members = [rank for rank in self.ranks if self.config.place_of(rank).group == group]
                self.in_flight += isinstance(order, Step) and group == 0
                self.moving += len(members) * (not isinstance(order, Step) and order.number is not None)
                for rank in members:
                    self.pool.pipes[rank].send(order)

    def _end_step(self):
        while not all(self.results):
            self._receive()
        self.in_flight -= 1
        self.scheduler.apply([own.popleft() for own in self.results])
        for report in self.scheduler.reports([b""]).values():
            for update in report.updates:
                self.updates[update.id].append(update)

    def _end_moves(self):
        while sum(map(len, self.moved)) < self.moving:
            self._receive()
        self.moving = 0
        for group, own in zip(self.scheduler.groups, self.moved, strict=True):
            for moved in sorted(own, key=lambda moved: moved.number):
                group.cache.moves.note(moved, len(self.ranks) // len(self.moved))
            own.clear()

    def _receive(self):
        rank, news = self.pool.receive(self.ranks)
        if not isinstance(news, ExpertLoad):
            (self.moved if isinstance(news, Moved) else self.results)[self.config.place_of(rank).group].append(news)
