"""A client through crashes, against a fake link: the real scheduler and a fake runner, stepped by hand."""

import asyncio
import functools
import random

import pytest

from moeray.cluster.client import EngineClient
from moeray.cluster.replay import TRIAL_TOKENS
from moeray.cluster.scheduler import Scheduler
from moeray.messages import Sampling
from tests.cluster.fake_runner import FakeRunner, capacity, expected_output, expected_prompt_logprobs

DEADLY = 77  # the engine crashes when it admits a sequence with this token


class FakeLink:
    """Its reports arrive a step late, so a crash loses tokens that were drawn, and a cancel crosses updates."""

    def __init__(self):
        self.client = EngineClient(capacity())
        self.crashes = 0
        self.connect()

    def connect(self, **sizes):
        self.scheduler, self.runner = Scheduler(capacity(**sizes)), FakeRunner(capacity(**sizes))
        self.travelling = []
        self.client.connect(self, self.scheduler.capacity)

    def send(self, orders):
        self.scheduler.take(b"", orders)

    def crash(self, **sizes):
        self.crashes += 1
        self.client.suspend()
        self.client.crashed("rank 0 died")
        self.connect(**sizes)

    async def step(self, count=1):
        for _ in range(count):
            await asyncio.sleep(0)
            if step := self.scheduler.schedule():
                if any(DEADLY in admission.tokens for admission in step.admissions):
                    self.crash()
                    continue
                self.scheduler.apply(self.runner.run(step))
            self.scheduler.check()
            arrived, self.travelling = self.travelling, list(self.scheduler.reports([b""]).values())
            for report in arrived:
                self.client.deliver(report)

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


def in_a_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


def tokens(updates):
    return [token for update in updates for token in update.tokens]


@pytest.mark.parametrize("seed", range(20))
@in_a_loop
async def test_streams_through_random_crashes_are_those_of_an_undisturbed_run(seed):
    chance, link, cases, totals = random.Random(seed), FakeLink(), [], []
    for _ in range(8):
        for _ in range(chance.randint(0, 3)):
            prompt = [chance.randrange(12) for _ in range(chance.randint(2, 50))]
            sampling = Sampling(max_tokens=chance.randint(1, 40), seed=len(cases), logprobs=0, prompt_logprobs=0)
            cases.append((prompt, sampling, link.client.submit(prompt, sampling)))
        await link.step(chance.randint(0, 12))
        totals.append(link.client.stats.generated_tokens)
        if link.client._journal._trial:  # a crash now would rightly be blamed on it
            link.client.suspend()
            link.connect()
            totals.clear()
        else:
            link.crash()
            assert totals == sorted(totals)
    for (prompt, sampling, _), updates in zip(cases, await link.finish(*(case[2] for case in cases)), strict=True):
        assert tokens(updates) == expected_output(prompt, sampling)
        assert all(len(update.logprobs) == 1 for update in updates)
        assert [update.prompt_logprobs for update in updates if update.prompt_logprobs] == [
            expected_prompt_logprobs(prompt)
        ]
    assert link.scheduler.idle and link.client.stats.waiting == 0


@in_a_loop
async def test_totals_go_on_after_a_crash_and_count_a_prompt_once():
    link = FakeLink()
    stream = link.client.submit([1, 2, 3], Sampling(max_tokens=10))
    await link.step(5)
    link.crash()
    await link.finish(stream)
    assert (link.client.stats.prompt_tokens, link.client.stats.generated_tokens) == (3, 10)


@in_a_loop
async def test_sequence_that_arrives_during_a_restart_waits_and_can_be_cancelled():
    link, sampling = FakeLink(), Sampling(max_tokens=5)
    link.client.crashed("rank 0 died")
    assert not link.client.ready and link.client.refusal is None
    kept, cancelled = link.client.submit([1], sampling), link.client.submit([2, 3], sampling)
    assert link.client.stats.waiting == 2
    cancelled.cancel()
    link.connect()
    assert list(map(tokens, await link.finish(kept, cancelled))) == [expected_output([1], sampling), []]
    assert link.client.stats.prompt_tokens == 1


@in_a_loop
async def test_only_the_sequence_that_crashes_alone_fails():
    link, sampling = FakeLink(), Sampling(max_tokens=30)
    streams = [link.client.submit([1], sampling), link.client.submit([2], sampling)]
    await link.step(4)
    streams += [link.client.submit([DEADLY], sampling), link.client.submit([3], sampling)]
    first, second, [deadly], third = await link.finish(*streams)
    assert [tokens(first), tokens(second), tokens(third)] == [expected_output([n], sampling) for n in (1, 2, 3)]
    assert deadly.finish_reason == "error" and "alone" in deadly.error and "rank 0 died" in deadly.error
    assert link.crashes == 3


@in_a_loop
async def test_suspects_run_alone_only_until_each_is_cleared():
    link, running = FakeLink(), []
    for token in range(3):
        link.client.submit([token], Sampling(max_tokens=200))
    for _ in range(2):
        await link.step(2)
        link.crash()
    link.client.submit([4], Sampling(max_tokens=200))
    for _ in range(5 * TRIAL_TOKENS):
        await link.step()
        running.append(len(link.scheduler.running))
    assert set(running[: 3 * TRIAL_TOKENS]) == {1} and running[-1] == 4


@in_a_loop
async def test_crash_just_after_a_suspect_was_cancelled_does_not_convict_the_next():
    link, sampling = FakeLink(), Sampling(max_tokens=9)
    leaving, staying = link.client.submit([1], sampling), link.client.submit([2], sampling)
    link.crash()
    link.crash()
    leaving.cancel()
    link.crash()
    assert tokens(*await link.finish(staying)) == expected_output([2], sampling)


@in_a_loop
async def test_lost_connection_without_a_crash_blames_nobody():
    link, sampling = FakeLink(), Sampling(max_tokens=20)
    stream = link.client.submit([1], sampling)
    for _ in range(5):
        await link.step(2)
        link.client.suspend()
        link.connect()
    assert tokens(*await link.finish(stream)) == expected_output([1], sampling)


@in_a_loop
async def test_shorter_context_after_a_restart_cuts_what_fits_and_fails_what_does_not():
    link = FakeLink()
    streams = [link.client.submit([1] * length, Sampling(max_tokens=50)) for length in (2, 20)]
    await link.step(3)
    link.crash(pages=4)
    short, long = await link.finish(*streams)
    assert link.client.capacity.max_model_len == 16
    assert tokens(short) == expected_output([1, 1], Sampling(max_tokens=14)) and short[-1].finish_reason == "length"
    assert "only 16 tokens" in long[-1].error


@in_a_loop
async def test_engine_that_is_not_coming_back_ends_live_waiting_and_later_sequences_with_the_cause():
    link, sampling = FakeLink(), Sampling(max_tokens=20)
    streams = [link.client.submit([1], sampling)]
    await link.step(3)
    link.client.suspend()
    streams.append(link.client.submit([2], sampling))
    link.client.disconnect("out of memory")
    streams.append(link.client.submit([3], sampling))
    assert [updates[-1].error for updates in await link.finish(*streams)] == ["out of memory"] * 3
    assert link.client.refusal == "out of memory"


@in_a_loop
async def test_draining_client_stays_unready_and_still_replays():
    link, sampling = FakeLink(), Sampling(max_tokens=20)
    stream = link.client.submit([1], sampling)
    await link.step(3)
    link.client.drain()
    link.crash()
    assert not link.client.ready and "shutting down" in link.client.refusal
    assert tokens(*await link.finish(stream)) == expected_output([1], sampling)
