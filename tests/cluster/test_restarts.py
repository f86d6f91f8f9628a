"""The supervisor's decisions, over an engine that follows a script."""

import asyncio
import types

import pytest

from moeray.cluster import restarts
from moeray.cluster.calls import Displaced, EngineFailure
from moeray.errors import StartupError
from tests.cluster.fake_runner import capacity

HANG = object()


class ScriptedEngine:
    """Each start takes the next outcome: a number of pages, an error or a hang. Once started, it crashes."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.restarts = restarts.Restarts(lambda: self.recoveries.append(self.restarts.status.capacity.pages))
        self.has_processes = False
        self.recoveries, self.failures = [], []
        with pytest.raises(IndexError):  # the script's end
            asyncio.run(self.restarts.keep_alive(self))

    async def place(self):
        assert self.restarts.status.endpoint is None
        self.failures.append(self.restarts.status.failure)

    async def start(self):
        assert not self.has_processes
        self.has_processes = True
        outcome = self.outcomes.pop(0)
        if outcome is HANG:
            await asyncio.Event().wait()
        if isinstance(outcome, Exception):
            raise outcome
        return capacity(pages=outcome), "endpoint"

    async def failure(self):
        assert self.restarts.status.endpoint and not self.restarts.status.failure
        return "rank 1 died"

    async def stop(self):
        self.has_processes = False


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(restarts, "DELAYS", (0, 0, 0))
    monkeypatch.setattr(restarts, "FAILED_DELAY", 0)
    monkeypatch.setattr(restarts, "LEAST_START_LIMIT", 0.01)


def test_first_start_is_a_failure_at_once():
    assert ScriptedEngine(StartupError("no such {model}")).failures == [None, "no such {model}"]


def test_three_failed_restarts_in_a_row_are_a_failure_until_one_works():
    died = EngineFailure("rank 0 died")
    engine = ScriptedEngine(8, died, HANG, 7, 6, died, died, StartupError("out of memory"), 5)
    *before, failure, after = engine.failures
    assert not any(before) and after is None
    assert "3 restarts failed" in failure and failure.endswith("out of memory")
    assert engine.recoveries == [7, 6, 5]


def test_nodes_lost_while_starting_are_no_failure():
    engine = ScriptedEngine(Displaced(), 8, *[Displaced()] * 5, 7)
    assert not any(engine.failures) and engine.recoveries == [7]


def test_later_tries_have_longer_for_a_node_that_must_download(monkeypatch):
    limits = []
    monkeypatch.setattr(restarts, "LEAST_START_LIMIT", 300)
    own = types.SimpleNamespace(**vars(asyncio))  # other tests' servers call the real one, in their threads
    own.timeout = lambda seconds: limits.append(seconds) or asyncio.timeout(seconds)
    monkeypatch.setattr(restarts, "asyncio", own)
    ScriptedEngine(8, *[TimeoutError()] * 3, 7)
    assert limits == [None, 300, 1200, 4800, 4800, 300]
