"""The scheduler's loop over real sockets, between fake ranks and routers, with no Ray."""

import asyncio
import contextlib
import multiprocessing
import threading

import pytest

from moeray.cluster.channel import RankLink, RouterLink
from moeray.cluster.scheduler_actor import SchedulerActor
from moeray.config import EngineConfig
from moeray.messages import Cancel, ExpertLoad, Sampling, Submit
from tests.cluster.fake_runner import FakeRunner, capacity, expected_output

CONFIG = EngineConfig(model="fake", data_parallel_size=2, tensor_parallel_size=2)
CAPACITY = capacity(pages=100_000, groups=2)
ENDLESS = Sampling(max_tokens=300_000)


def run_rank(endpoint, rank):
    link, runner = RankLink(endpoint, rank), FakeRunner(CAPACITY)
    while True:
        result = runner.run(link.receive(wait=True))
        link.send(ExpertLoad(rank, runner.tokens_computed))
        if CONFIG.place_of(rank).tensor_rank == 0:
            link.send(result)


def run_engine(pipe):
    actor = SchedulerActor(CONFIG, host="127.0.0.1")
    for_routers, for_ranks = actor.endpoints()
    for rank in 2, 0, 3, 1:
        threading.Thread(target=run_rank, args=[for_ranks, rank], daemon=True).start()
    actor.meet_ranks()
    pipe.send(for_routers)
    actor.run(CAPACITY)


@pytest.fixture
def endpoint():
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    engine = processes.Process(target=run_engine, args=[theirs])
    engine.start()
    yield ours.recv()
    engine.kill()
    engine.join()


class Router:
    def __init__(self, endpoint):
        self.link, self.tokens = RouterLink(endpoint), []
        self.reports = self.link.reports()

    async def until(self, condition):
        async with asyncio.timeout(60):
            while True:
                report = await anext(self.reports)
                self.tokens += [token for update in report.updates for token in update.tokens]
                if condition(report.stats):
                    return report.stats


def test_routers_get_their_own_tokens_and_one_that_goes_frees_its_pages(endpoint):
    async def scenario():
        staying, leaving, sampling = Router(endpoint), Router(endpoint), Sampling(max_tokens=20)
        async with contextlib.aclosing(staying.reports), contextlib.aclosing(leaving.reports):
            for router, prompt in (staying, [1, 2]), (leaving, [3, 4]):
                router.link.send([Submit(id=0, prompt=prompt, sampling=sampling)])
                await router.until(lambda stats, router=router: len(router.tokens) == 20)
                assert router.tokens == expected_output(prompt, sampling)
            await staying.until(lambda stats: stats.rank_tokens == [42, 42, 0, 0])

            for router in staying, leaving:
                router.link.send([Submit(id=1, prompt=[5], sampling=ENDLESS)])
            await staying.until(lambda stats: stats.running == 2 and min(stats.rank_tokens) > 0)
            staying.link.send([Cancel(1), Cancel(1)])
            await staying.until(lambda stats: stats.running == 1)
            await leaving.reports.aclose()
            assert (await staying.until(lambda stats: stats.running == 0)).kv_usage == 0

    asyncio.run(scenario())
