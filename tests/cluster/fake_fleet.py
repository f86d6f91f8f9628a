"""Routers and engines in one process, stepped by hand: the real clients, roster and schedulers over fake runners."""

import asyncio
import functools
import itertools

from moeray.cluster.client import EngineClient
from moeray.cluster.groups import Groups
from moeray.cluster.roster import Roster
from moeray.cluster.status import EngineStatus, Status
from moeray.messages import Report
from tests.cluster.fake_runner import FakeRunner, capacity

DEADLY = 77  # an engine crashes when it admits a sequence with this token
RESTART_STEPS = 3


class FakeEngine:
    """Its reports arrive a step late, so a crash loses tokens that were drawn, and a cancel crosses updates."""

    runs = itertools.count()

    def __init__(self, sizes, crashed_run="", away=0):
        self.scheduler, self.runner = Groups(capacity(**sizes), 1), FakeRunner(capacity(**sizes))
        self.run, self.crashed_run, self.away = str(next(self.runs)), crashed_run, away
        self.routers, self.travelling, self.draining = {}, {}, False

    @property
    def status(self):
        past = {"crashed_run": self.crashed_run, "crash": "rank 0 died", "draining": self.draining}
        running = {"run": self.run, "capacity": self.runner.capacity, "endpoint": "somewhere"}
        return EngineStatus(**past, **{} if self.away else running)


class Link:
    def __init__(self, scheduler, router):
        self.send = functools.partial(scheduler.take, router)


class Fleet:
    def __init__(self, engines=1, routers=1, **sizes):
        self.sizes, self.crashes = sizes, 0
        self.engines = {str(number): FakeEngine(sizes) for number in range(engines)}
        self.clients = [EngineClient(capacity(**sizes)) for _ in range(routers)]
        self.client = self.clients[0]
        self._roster = Roster(clock=lambda: 0)
        self.exchange()

    def exchange(self):
        """What each router does with its supervisor, several times a second."""
        for number, client in enumerate(self.clients):
            placed = self._roster.hear(client.news())
            engines = {name: engine.status for name, engine in self.engines.items()}
            court = self._roster.court(engines)
            client.follow(Status(engines=engines, court=court, placed=placed, cursor=self._roster.cursor))
            for name, engine in self.engines.items():
                if not engine.away and (router := bytes([number])) not in engine.routers:
                    engine.routers[router] = client
                    client.connect(Link(engine.scheduler, router), name)
                    client.deliver(Report([], engine.scheduler.stats), name)

    def cut(self, name="0"):
        """The engine's connections are lost."""
        engine = self.engines[name]
        engine.travelling = {}
        for router in list(engine.routers):
            engine.scheduler.drop(router)
            engine.routers.pop(router).suspend(name)

    def crash(self, name="0", away=RESTART_STEPS, **sizes):
        self.crashes += 1
        self.cut(name)
        self.engines[name] = FakeEngine(self.sizes | sizes, self.engines[name].run, away)

    async def step(self, count=1):
        for _ in range(count):
            self.exchange()
            await asyncio.sleep(0)
            for name, engine in self.engines.items():
                engine.away = max(0, engine.away - 1)
                if steps := engine.scheduler.schedule():
                    if any(DEADLY in admission.tokens for admission in steps[0].admissions):
                        self.crash(name)
                        continue
                    engine.scheduler.apply(map(engine.runner.run, steps))
                engine.scheduler.check()
                arrived, engine.travelling = engine.travelling, engine.scheduler.reports(engine.routers)
                for router, report in arrived.items():
                    engine.routers[router].deliver(report, name)

    async def finish(self, *streams):
        """The updates of each stream."""

        async def read(stream):
            return [update async for updates in stream for update in updates]

        reading = asyncio.gather(*map(read, streams))
        for _ in range(2000):
            await self.step()
            if reading.done():
                return reading.result()
        raise AssertionError("a stream never ended")

    def sequences(self):
        return [engine.scheduler.stats.running + engine.scheduler.stats.waiting for engine in self.engines.values()]


def in_a_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


def tokens(updates):
    return [token for update in updates for token in update.tokens]
