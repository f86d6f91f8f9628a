"""The scheduler's loop over real sockets, between a fake rank and real clients, with no Ray."""

import asyncio
import contextlib
import multiprocessing

import pytest

from moeray.cluster.attachment import attach
from moeray.cluster.channel import RankLink
from moeray.cluster.scheduler_actor import SchedulerActor
from moeray.cluster.status import Status
from moeray.config import EngineConfig
from moeray.messages import Sampling
from tests.cluster.fake_runner import FakeRunner, capacity, expected_output

CAPACITY = capacity(pages=100_000)
ENDLESS = Sampling(max_tokens=300_000)


def run_scheduler(pipe):
    actor = SchedulerActor(EngineConfig(model="fake"), host="127.0.0.1")
    pipe.send(actor.endpoints())
    actor.meet_ranks()
    actor.run(CAPACITY)


def run_rank(endpoint):
    link, runner = RankLink(endpoint), FakeRunner(CAPACITY)
    while True:
        link.send(runner.run(link.receive(wait=True)))


class FakeSupervisor:
    """Answers `status.remote()`."""

    def __init__(self):
        self.status = self
        self.crashes, self.failure = 0, None
        self.start()

    def start(self):
        processes = multiprocessing.get_context("spawn")
        ours, theirs = processes.Pipe()
        self.scheduler = processes.Process(target=run_scheduler, args=[theirs])
        self.scheduler.start()
        self.endpoint, for_ranks = ours.recv()
        self.rank = processes.Process(target=run_rank, args=[for_ranks])
        self.rank.start()

    def stop(self):
        for process in (self.scheduler, self.rank):
            process.kill()
            process.join()

    async def remote(self):
        return Status(capacity=CAPACITY, endpoint=self.endpoint, crashes=self.crashes, failure=self.failure)


@pytest.fixture
def supervisor():
    supervisor = FakeSupervisor()
    yield supervisor
    supervisor.stop()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def tokens(stream):
    return [token async for updates in stream for update in updates for token in update.tokens]


def test_routers_get_their_own_tokens_and_one_that_goes_frees_its_pages(supervisor):
    async def scenario():
        with contextlib.closing(await attach(supervisor)) as staying:
            leaving = await attach(supervisor)
            sampling = Sampling(max_tokens=20)
            streams = [staying.submit([1, 2], sampling), leaving.submit([3, 4], sampling)]
            assert [await tokens(stream) for stream in streams] == [
                expected_output([1, 2], sampling),
                expected_output([3, 4], sampling),
            ]

            cancelled = staying.submit([5], ENDLESS)
            leaving.submit([6], ENDLESS)
            await until(lambda: staying.stats.running == 2)
            cancelled.cancel()
            cancelled.cancel()
            assert await tokens(cancelled) == []
            await until(lambda: staying.stats.running == 1)
            leaving.close()
            await until(lambda: staying.stats.running == 0)
            assert staying.stats.kv_usage == 0

    asyncio.run(scenario())


def test_client_follows_a_restart_and_ends_its_sequences_when_the_supervisor_gives_up(supervisor):
    async def scenario():
        with contextlib.closing(await attach(supervisor)) as client:
            live = client.submit([1], ENDLESS)
            received = [token for update in await anext(live) for token in update.tokens]
            supervisor.stop()
            await until(lambda: not client.ready)
            before = client.stats.generated_tokens
            supervisor.crashes += 1
            supervisor.start()
            await until(lambda: client.stats.generated_tokens > before + 10)
            received += [token for update in await anext(live) for token in update.tokens]
            assert received == expected_output([1], Sampling(max_tokens=len(received)))
            assert client.recoveries == 1 and len(received) > before

            supervisor.failure = "out of memory\nTraceback"
            assert [updates[-1] async for updates in live][-1].error == "out of memory"
            assert not client.ready

    asyncio.run(scenario())
