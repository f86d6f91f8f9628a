"""The commands, probes, hooks and Serve config that the chart renders, run on real Ray."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.charts import MODES, render
from tests.deploy.hosts import SWITCH
from tests.deploy.pods import HEAD, SECRETS, Release
from tests.deploy.programs import need
from tests.servers import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

KEY = SECRETS["api-key"]
BODY = {"model": "tiny", "prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def install(network, cpu_image, readable_moe):
    need("helm")
    values = {
        "model": "/model",
        "options": {"served_model_name": "tiny", "watchdog_seconds": 300, "max_num_seqs": 1},
        "volumes": [{"name": "model", "hostPath": {"path": str(readable_moe)}}],
        "volumeMounts": [{"name": "model", "mountPath": "/model"}],
        "parallel": {"data": 2, "expert": True},
        "workers": {"nodes": 2, "gpusPerNode": 0, "resources": {"requests": {"cpu": 1}}},
        "routers": {"replicas": 1},
        "apiKey": {"secret": "keys"},
        "hubToken": {"secret": "keys"},
        "drainSeconds": 1200,
        "env": [{"name": "RAY_worker_niceness", "value": "0"}],  # or a busy machine starves the actors
    }
    return lambda more: Release(network, cpu_image, render(values | more))


def complete(network, release):
    return json.load(network.open(f"{release.url}/v1/completions", BODY, KEY))["choices"]


def ranks(release):
    return [[each.pid for each in pod.host.processes("ray::WorkerActor")] for pod in release.pods]


@pytest.mark.parametrize("mode", MODES)
def test_pods_serve_and_finish_their_streams_when_all_are_deleted(network, install, mode):
    release = install({"mode": mode})
    release.wait_until_ready()
    status, output = release.helm_test()
    assert status == 0 and "tiny answered" in output
    assert all(pod.passes("startupProbe") and pod.passes("livenessProbe") for pod in release.pods)
    assert list(map(len, ranks(release))) == [0, 0, 1, 1]
    assert all(network.status(f"http://{pod.host.address}:8080/metrics") == 200 for pod in release.pods)

    assert network.status(f"{release.url}/v1/completions", BODY) == 401
    assert release.dashboard(token="0" * 64) is None
    shown = [pod.host.log.read_text() for pod in release.pods] + ([release.dashboard()] if mode == "rayservice" else [])
    assert not any(secret in text for secret in SECRETS.values() for text in shown)
    assert network.packets_for_elsewhere() == 0

    long = BODY | {"max_tokens": 500, "n": 4, "stream": True, "stream_options": {"include_usage": True}}
    stream = network.open(f"{release.url}/v1/completions", long, KEY)
    with ThreadPoolExecutor(5) as threads:
        events = threads.submit(stream.read)
        hooks = [threads.submit(pod.delete) for pod in release.pods]
        wait_for(lambda: network.status(f"{release.url}/health") != 200, 600)
        assert not events.done(), "the stream must be live at the drain, or this shows nothing"
        *_, last, done = events.result().decode().strip().split("\n\n")
        assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 2000 and done == "data: [DONE]"
        assert [hook.result() for hook in hooks] == [0] * 4


def test_with_redis_the_model_is_served_while_the_head_is_replaced(network, install):
    need("redis-server")
    command = ["redis-server", "--bind", SWITCH, "--save", "", "--requirepass", SECRETS["password"]]
    with network.submit(subprocess.Popen, command, stdout=subprocess.DEVNULL).result() as redis:
        try:
            tolerance = {"redisAddress": f"{SWITCH}:6379", "password": {"secret": "keys"}}
            release = install({"mode": "statefulset", "gcsFaultTolerance": tolerance})
            release.wait_until_ready()
            choices, before = complete(network, release), ranks(release)

            release.head.host.kill()
            assert all(pod.passes("livenessProbe") for pod in release.pods[1:])
            assert complete(network, release) == choices

            release.head = release.start("head", HEAD)
            wait_for(lambda: release.head.host.processes("ray::ServeController"), 600)
            status = lambda: release.head.host.start("serve", "status", stdout=subprocess.PIPE).communicate()[0]  # noqa: E731
            wait_for(lambda: "status: RUNNING" in status(), 600)
            assert complete(network, release) == choices
            assert ranks(release) == before
        finally:
            redis.kill()
