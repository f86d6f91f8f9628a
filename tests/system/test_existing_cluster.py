"""`--ray-address`, against a cluster that the test starts and that outlives the servers on it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from moeray.cluster.embedded import EmbeddedCluster
from tests.servers import Server, wait_for
from tests.system.calls import complete, health


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # those who join must stay on loopback too
        cluster = EmbeddedCluster()
        try:
            yield cluster.address()
        finally:
            cluster.stop()


def actors(title=""):
    """The cluster's actors, which are this process's descendants and no server's."""
    titles = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            titles[process.pid] = " ".join(process.cmdline())
    return {pid for pid, found in titles.items() if found.startswith(f"ray::{title}")}


@pytest.mark.slow
def test_server_outlives_its_killed_command_until_replaced_and_then_cleans_up(address, tiny_moe):
    joining = ("--ray-address", address, "--device", "cpu")
    others = actors("WorkerActor") | actors("Serve")
    with Server(tiny_moe.name, *joining, cwd=tiny_moe.parent) as first:
        choices = complete(first.url, first.model)["choices"]
        first.stop(signal.SIGKILL)
        assert complete(first.url, first.model)["choices"] == choices
    old_workers = actors("WorkerActor") - others

    namesake = Server(tiny_moe, *joining)
    assert namesake.process.wait(timeout=120) == 1
    assert "--replace" in namesake.output

    with Server(tiny_moe, *joining, "--replace", "--port", first.url.rpartition(":")[2]) as second:
        assert second.url == first.url
        assert complete(second.url, second.model)["choices"] == choices
        assert len(old_workers) == 1 and not old_workers & actors("WorkerActor")
        assert second.stop() == 0
    assert health(second) is None
    wait_for(lambda: actors("WorkerActor") | actors("Serve") <= others)


@pytest.mark.slow
def test_replacing_a_server_ends_its_command_which_leaves_the_new_one_alone(address, tiny_moe):
    joining = ("--ray-address", address, "--device", "cpu", "--replace")
    with contextlib.ExitStack() as servers:
        first = servers.enter_context(Server(tiny_moe, *joining))
        with socket.create_server(("127.0.0.1", 0)) as other:
            mistaken = Server(tiny_moe, *joining, "--port", str(other.getsockname()[1]))
            servers.callback(mistaken.stop)
            assert mistaken.process.wait(timeout=120) == 1 and "is in use" in mistaken.output
        assert complete(first.url, first.model)["choices"]

        second = servers.enter_context(Server(tiny_moe, *joining, "--port", first.url.rpartition(":")[2]))
        assert first.process.wait(timeout=120) == 0
        assert "has replaced" in first.output

        second.process.send_signal(signal.SIGSTOP)  # so that it notices only when its successor is up
        servers.callback(second.process.send_signal, signal.SIGCONT)
        third = servers.enter_context(Server(tiny_moe, *joining))
        second.process.send_signal(signal.SIGCONT)
        assert second.process.wait(timeout=120) == 0
        assert complete(third.url, third.model)["choices"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "losers_status"), [((), 1), (("--replace",), 0)], ids=["plain", "replacing"])
def test_of_two_commands_that_start_together_one_serves_and_cleans_up(address, tiny_moe, flags, losers_status):
    others = actors("WorkerActor") | actors("Serve")
    with contextlib.ExitStack() as stack:
        twins = [Server(tiny_moe, "--ray-address", address, "--device", "cpu", *flags) for _ in range(2)]
        for twin in twins:
            stack.callback(twin.stop)
        [loser] = wait_for(lambda: [twin for twin in twins if twin.process.poll() is not None])
        assert loser.process.returncode == losers_status
        assert "server named moeray" in loser.output and "Traceback" not in loser.output
        twins.remove(loser)
        with twins[0] as winner:
            assert complete(winner.url, winner.model)["choices"]
    wait_for(lambda: actors("WorkerActor") | actors("Serve") <= others)


def test_wrong_token_is_refused(address, tiny_moe):
    server = Server(tiny_moe, "--ray-address", address, env={"RAY_AUTH_TOKEN": "0" * 64})
    assert server.process.wait(timeout=120) == 1
    assert "could not join" in server.output


def test_actors_of_the_embedded_cluster_have_the_users_home_and_so_its_caches(address):
    script = "import os, ray, sys; ray.init(sys.argv[1])\n"
    script += "print(ray.get(ray.remote(lambda: os.getenv('HOME')).remote()))"
    output = subprocess.run([sys.executable, "-c", script, address], stdout=subprocess.PIPE, text=True, check=True)
    assert os.environ["HOME"] in output.stdout.splitlines()


LLM_SCRIPT = """
import sys
from moeray import LLM, SamplingParams

def tokens(**options):
    with LLM(sys.argv[1], device="cpu", **options) as llm:
        [result] = llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(temperature=0, ignore_eos=True))
    return result.outputs[0].token_ids

alone = tokens()
assert "ray" not in sys.modules
assert alone == tokens(tensor_parallel_size=2, ray_address=sys.argv[2] or None)
print(len(alone))
"""
RECOVERING_SCRIPT = """
import sys, psutil
from moeray import LLM, SamplingParams

prompt, params = {"prompt_token_ids": [5, 6, 7]}, SamplingParams(seed=1, max_tokens=100, ignore_eos=True)
with LLM(sys.argv[1], device="cpu", tensor_parallel_size=2) as llm:
    [expected] = llm.generate(prompt, params)
    pieces = llm.stream(prompt, params)
    tokens = list(next(pieces).token_ids)
    ours = psutil.Process().children(recursive=True)
    next(each for each in ours if "ray::WorkerActor" in " ".join(each.cmdline())).kill()
    tokens += [token for piece in pieces for token in piece.token_ids]
    assert tokens == list(expected.outputs[0].token_ids)
    assert llm._engine.recoveries == 1
"""


@pytest.mark.parametrize("cluster", ["joined", pytest.param("embedded", marks=pytest.mark.slow)])
def test_llm_gives_the_same_tokens_on_ray_as_without(address, tiny_moe, cluster):
    others = actors("WorkerActor")
    command = [sys.executable, "-c", LLM_SCRIPT, tiny_moe, address if cluster == "joined" else ""]
    assert int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1]) == 16
    wait_for(lambda: actors("WorkerActor") <= others)


@pytest.mark.slow
@pytest.mark.parametrize("has_state", [False, True], ids=["plain", "with state and drafts"])
def test_llm_on_ray_streams_through_a_crash(tiny_moe, tmp_path, has_state):
    if has_state:
        from tests.workers.v4.checkpoints import V41, save

        save(V41, tmp_path)
    command = [sys.executable, "-c", RECOVERING_SCRIPT, tmp_path / "plain" if has_state else tiny_moe]
    assert subprocess.run(command).returncode == 0
