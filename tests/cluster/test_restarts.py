"""The supervisor's decisions, over an engine that follows a script."""

import asyncio

import pytest

from moeray.cluster import restarts
from moeray.cluster.calls import EngineFailure
from moeray.errors import StartupError
from tests.cluster.fake_runner import capacity

HANG = object()


class ScriptedEngine:
    """Each start takes the next outcome: a number of pages, an error or a hang. Once started, it crashes."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.restarts = restarts.Restarts()
        self.has_processes = False
        self.lives = []
        asyncio.run(self.restarts.keep_alive(self))

    async def place(self):
        assert self.restarts.status.endpoint is None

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
        status = self.restarts.status
        self.lives.append((status.capacity.pages, status.recoveries))
        return "rank 1 died"

    async def stop(self):
        self.has_processes = False


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(restarts, "DELAYS", (0, 0, 0))
    monkeypatch.setattr(restarts, "LEAST_START_LIMIT", 0.01)


def test_first_start_is_tried_once():
    engine = ScriptedEngine(StartupError("no such model"), 8)
    assert engine.restarts.status.failure == "no such model"
    assert engine.outcomes == [8] and not engine.has_processes


def test_it_gives_up_after_three_failed_restarts_in_a_row():
    died = EngineFailure("rank 0 died")
    engine = ScriptedEngine(8, died, HANG, 7, 6, died, died, StartupError("out of memory"), 5)
    assert engine.lives == [(8, 0), (7, 1), (6, 2)]
    status = engine.restarts.status
    assert "3 restarts failed" in status.failure and status.failure.endswith("out of memory")
    assert (status.endpoint, status.recoveries) == (None, 2)
    assert engine.outcomes == [5] and not engine.has_processes
