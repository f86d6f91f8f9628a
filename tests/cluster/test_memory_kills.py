"""Once Ray has killed an actor for its node's memory, every call to it raises an error that is no `RayActorError`."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from ray.exceptions import OutOfMemoryError

from moeray.cluster.attachment import SupervisorLink
from moeray.cluster.calls import EngineFailure, result
from moeray.cluster.status import Status
from moeray.serving.shared_store import SharedStore

CAUSE = "1 worker(s) were killed due to the node running low on memory."
KILLED = OutOfMemoryError(f"{CAUSE}\nTop 10 memory users:\nRefer to the documentation")


def actor(outcome):
    method = SimpleNamespace(remote=AsyncMock(side_effect=[outcome]))
    return SimpleNamespace(status=method, get=method)


def test_a_ranks_failure_gives_the_cause_and_not_rays_advice():
    with pytest.raises(EngineFailure) as failure:
        asyncio.run(result("rank 1", actor(KILLED).status.remote()))
    assert str(failure.value) == f"rank 1 died\n{CAUSE}"


def test_a_supervisor_is_reported_dead():
    assert CAUSE in asyncio.run(SupervisorLink(actor(KILLED)).status()).failure


def test_a_router_finds_the_next_supervisor():
    link = SupervisorLink(actor(KILLED), lambda: actor(Status(recoveries=3)))
    assert [asyncio.run(link.status()).recoveries for _ in range(2)] == [0, 3]


def test_a_router_finds_the_next_response_store():
    store = SharedStore(iter([actor(KILLED), actor(b"record")]).__next__)
    assert asyncio.run(store.get("id")) == b"record"
