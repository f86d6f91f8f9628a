"""The scheduler's process: one endless loop between the routers' socket and the ranks'."""

import gc
import time
from collections import deque

import zmq

from moeray.cluster.channel import HELLO, Endpoint, Listener, decode_orders, decode_result, encode
from moeray.cluster.groups import Groups
from moeray.cluster.moves import next_orders
from moeray.cluster.prefill_links import Links, ToDecodeEngines, ToPrefillEngines
from moeray.config import EngineConfig
from moeray.messages import Capacity, ExpertLoad, Moved, Report, StepResult

# Objects made before Python looks for cycles. A step's must fit, or they age, and set off full collections.
YOUNG_OBJECTS = 200_000
WAKE_MS = 500  # with no news, for the links between engines


class SchedulerActor:
    def __init__(self, config: EngineConfig, host: str | None = None) -> None:
        if host is None:
            import ray

            host = ray.util.get_node_ip_address()
        self._config = config
        self._router_side = Listener(host)
        self._rank_side = Listener(host)
        self._routers: set[bytes] = set()
        self._ranks: dict[bytes, int] = {}  # each with its group
        self._members: list[list[bytes]] = [[] for _ in range(config.data_parallel_size)]  # each group's ranks
        self._prefill_engines: list[Endpoint] = []
        self._results = [deque[StepResult]() for _ in range(config.data_parallel_size)]
        self._working_since: float | None = None  # since the last result, or the end of a rest; None at rest

    def endpoints(self) -> tuple[Endpoint, Endpoint]:
        """For routers, and for ranks."""
        return self._router_side.endpoint, self._rank_side.endpoint

    def meet_ranks(self) -> None:
        while len(self._ranks) < self._config.ranks:
            peer, number = self._rank_side.socket.recv_multipart()
            self._ranks[peer] = self._config.place_of(int(number)).group
            self._members[self._ranks[peer]].append(peer)

    def stalled_seconds(self) -> float:
        """For how long it has had work and no step has ended. The watchdog asks this on another thread."""
        since = self._working_since
        return 0.0 if since is None else time.monotonic() - since

    def use_prefill_engines(self, endpoints: list[Endpoint]) -> None:
        """The supervisor calls this on another thread."""
        self._prefill_engines[:] = endpoints

    def run(self, capacity: Capacity, store: tuple[str, int] | None = None) -> None:
        """Returns only by raising, when a rank has been cut off.

        With the address of its ranks' `store` it is a prefill engine, and decode engines take the routers' place.
        """
        scheduler = Groups(capacity, self._config.data_parallel_size, self._config.enable_prefix_caching)
        poller = zmq.Poller()
        poller.register(self._router_side.socket, zmq.POLLIN)
        poller.register(self._rank_side.socket, zmq.POLLIN)
        links: Links = ToPrefillEngines(scheduler, poller, self._prefill_engines)
        if store:
            links = ToDecodeEngines(scheduler, self._router_side, store)
        gc.freeze()  # or each full collection walks through all of Ray's objects
        gc.set_threshold(YOUNG_OBJECTS)
        while True:
            poller.poll(WAKE_MS)
            self._working_since = self._working_since or time.monotonic()
            if self._take_results(scheduler) | (not store and self._take_orders(scheduler)) | links.exchange():
                self._schedule(scheduler)
                self._report(scheduler)
            if scheduler.idle or (links.is_waiting and not scheduler.groups[0].in_flight):
                self._working_since = None

    def _take_results(self, scheduler: Groups) -> bool:
        """A step has ended once every group has answered. False if nothing has changed."""
        changed = False
        for rank, message in self._rank_side.received():
            if isinstance(news := decode_result(message), ExpertLoad):
                scheduler.outbox.note(news)
                changed = True
            elif isinstance(news, Moved):
                scheduler.groups[self._ranks[rank]].cache.moves.note(news, len(self._members[0]))
                changed = True
            else:
                self._results[self._ranks[rank]].append(news)
        while all(self._results):
            self._working_since, changed = time.monotonic(), True
            scheduler.apply([results.popleft() for results in self._results])
            if all(self._results) and self._routers:  # or the next step would unpack this one's tokens
                self._report(scheduler)
        return changed

    def _take_orders(self, scheduler: Groups) -> bool:
        changed = False
        for router, message in self._router_side.received():
            if message == HELLO:
                self._routers.add(router)
                self._router_side.send(router, encode(Report([], scheduler.stats)))
            elif router in self._routers:
                scheduler.take(router, decode_orders(message))
                changed = True
        return changed

    def _schedule(self, scheduler: Groups) -> None:
        while orders := next_orders(scheduler):
            for group, order in orders:
                message = encode(order)
                if not all(self._rank_side.send(rank, message) for rank in self._members[group]):
                    raise ConnectionError("the connection to a rank was lost")

    def _report(self, scheduler: Groups) -> None:
        """Every step changes the figures and so reaches every router: one that died is noticed within a step."""
        while reports := scheduler.outbox.reports(self._routers, scheduler.stats):
            for router, report in reports.items():
                if not self._router_side.send(router, encode(report)):
                    self._routers.remove(router)
                    scheduler.drop(router)
