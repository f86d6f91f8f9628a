"""The engine thread, with a fake worker in place of the model."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from moeray.cluster import in_process
from moeray.cluster.engine import start_engine
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.messages import ExpertLoad, Progress, Sampling
from tests.cluster.fake_runner import FakeRunner, capacity, expected_output

FATAL = 11


class FakeWorker:
    """Its steps run when their results are asked for, as a GPU's seem to."""

    def __init__(self):
        self.runner = FakeRunner(capacity())
        self.in_flight = self.most_in_flight = 0
        self.expert_load = SimpleNamespace(read=lambda: ExpertLoad(0, self.runner.tokens_computed))

    def progress(self):
        return Progress("Loading")

    def load(self):
        return self.runner.capacity

    def launch(self, step):
        if any(admission.tokens == [FATAL] for admission in step.admissions):
            raise RuntimeError("out of memory")
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        return SimpleNamespace(ready=lambda: False, result=lambda: self.finish(step))

    def finish(self, step):
        self.in_flight -= 1
        return self.runner.run(step)


@pytest.fixture
def worker(monkeypatch):
    worker = FakeWorker()
    monkeypatch.setattr(in_process, "create_worker", lambda config, rank: worker)
    return worker


def run(scenario):
    async def main():
        with contextlib.closing(await start_engine(EngineConfig(model="fake"))) as client:
            await scenario(client)

    asyncio.run(main())


async def updates_of(stream):
    return [update async for updates in stream for update in updates]


def test_two_steps_are_in_flight_and_closing_ends_the_thread(worker):
    threads = set(threading.enumerate())

    async def scenario(client):
        sampling = Sampling(max_tokens=30)
        streams = [client.submit([number], sampling) for number in range(10)]
        for number, stream in enumerate(streams):
            assert [update.tokens[0] for update in await updates_of(stream)] == expected_output([number], sampling)
        assert client.stats.generated_tokens == 300

    run(scenario)
    assert worker.most_in_flight == 2
    assert set(threading.enumerate()) <= threads


def test_worker_that_raises_ends_every_sequence_with_the_cause(worker):
    async def scenario(client):
        for stream in [client.submit([token], Sampling(max_tokens=5)) for token in (1, FATAL)]:
            assert (await updates_of(stream))[-1].error == "the engine failed: out of memory"
        assert not client.ready

    run(scenario)


def test_refusal_to_load_reaches_the_caller(worker):
    def load():
        raise StartupError("too large")

    worker.load = load
    with pytest.raises(StartupError, match="too large"):
        asyncio.run(start_engine(EngineConfig(model="fake")))
