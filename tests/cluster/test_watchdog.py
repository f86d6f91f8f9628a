import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from moeray.cluster.calls import EngineFailure
from moeray.cluster.processes import Process, end_here
from moeray.cluster.watchdog import watch

LIMIT = 0.05


async def at_once():
    return 0.0


async def never():
    await asyncio.Event().wait()


@pytest.mark.parametrize(("rank", "scheduler", "name"), [(never, at_once, "rank 1"), (at_once, never, "the scheduler")])
def test_silent_process_is_named(rank, scheduler, name):
    with pytest.raises(EngineFailure, match=f"{name} hung"):
        asyncio.run(watch({"rank 0": at_once, "rank 1": rank}, scheduler, LIMIT))


def test_slow_steps_pass_and_one_over_the_limit_does_not():
    stalls = [0.9 * LIMIT] * 30 + [1.1 * LIMIT]

    async def stalled_seconds():
        return stalls.pop(0)

    with pytest.raises(EngineFailure, match="--watchdog-seconds"):
        asyncio.run(watch({"rank 0": at_once}, stalled_seconds, LIMIT))
    assert stalls == []


def test_frozen_process_is_killed_and_a_later_one_with_its_pid_is_not():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        try:
            child.send_signal(signal.SIGSTOP)
            created = psutil.Process(child.pid).create_time()
            end_here([Process("node", child.pid, created - 60)])
            assert child.poll() is None
            end_here([Process("node", child.pid, created)])
            assert child.poll() == -signal.SIGKILL
        finally:
            child.kill()
