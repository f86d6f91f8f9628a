"""The scheduler's process: one endless loop between the routers' socket and the ranks'."""

import gc
import time

import zmq

from moeray.cluster.channel import HELLO, Endpoint, Listener, decode_orders, decode_result, encode
from moeray.cluster.scheduler import Scheduler
from moeray.config import EngineConfig
from moeray.messages import Capacity, ExpertLoad, Report


class SchedulerActor:
    def __init__(self, config: EngineConfig, host: str | None = None) -> None:
        if host is None:
            import ray

            host = ray.util.get_node_ip_address()
        self._config = config
        self._router_side = Listener(host)
        self._rank_side = Listener(host)
        self._routers: set[bytes] = set()
        self._ranks: list[bytes] = []
        self._working_since: float | None = None  # since the last result, or the end of a rest; None at rest

    def endpoints(self) -> tuple[Endpoint, Endpoint]:
        """For routers, and for ranks."""
        return self._router_side.endpoint, self._rank_side.endpoint

    def meet_ranks(self) -> None:
        self._ranks = [self._rank_side.socket.recv_multipart()[0] for _ in range(self._config.ranks)]

    def stalled_seconds(self) -> float:
        """For how long it has had work and no step has ended. The watchdog asks this on another thread."""
        since = self._working_since
        return 0.0 if since is None else time.monotonic() - since

    def run(self, capacity: Capacity) -> None:
        """Returns only by raising, when a rank has been cut off."""
        scheduler = Scheduler(capacity, self._config.enable_prefix_caching)
        poller = zmq.Poller()
        poller.register(self._router_side.socket, zmq.POLLIN)
        poller.register(self._rank_side.socket, zmq.POLLIN)
        gc.freeze()  # or each full collection walks through all of Ray's objects
        while True:
            poller.poll()
            self._working_since = self._working_since or time.monotonic()
            for _, message in self._rank_side.received():
                if isinstance(news := decode_result(message), ExpertLoad):
                    scheduler.outbox.note(news)
                else:
                    self._working_since = time.monotonic()
                    scheduler.apply(news)
            self._take_orders(scheduler)
            while step := scheduler.schedule():
                message = encode(step)
                if not all(self._rank_side.send(rank, message) for rank in self._ranks):
                    raise ConnectionError("the connection to a rank was lost")
            self._report(scheduler)
            if scheduler.idle:
                self._working_since = None

    def _take_orders(self, scheduler: Scheduler) -> None:
        for router, message in self._router_side.received():
            if message == HELLO:
                self._routers.add(router)
                self._router_side.send(router, encode(Report([], scheduler.stats)))
            elif router in self._routers:
                scheduler.take(router, decode_orders(message))

    def _report(self, scheduler: Scheduler) -> None:
        """Every step changes the figures and so reaches every router: one that died is noticed within a step."""
        while reports := scheduler.reports(self._routers):
            for router, report in reports.items():
                if not self._router_side.send(router, encode(report)):
                    self._routers.remove(router)
                    scheduler.drop(router)
