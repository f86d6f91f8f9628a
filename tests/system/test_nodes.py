"""Real clusters of several nodes. Each test runs a function of this file as a program, in namespaces of its own."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.nodes import BIN, Cluster, can_isolate, isolate
from tests.servers import MOERAY, wait_for
from tests.system.calls import LONG_CONTEXT, complete, endless_stream, health, stream

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
RANK = "ray::WorkerActor"
LONG_CONTEXT_ARGS = {"hf_overrides": {"max_position_embeddings": 32768}, "max_model_len": 32768}


def deploy(cluster, args, **top):
    """Sends a config with Serve's own command."""
    application = {"name": "moeray", "import_path": "moeray:build_app", "args": args}
    if "port" in args:
        application["route_prefix"] = None
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(top | {"applications": [application]}, file)
        file.flush()
        cluster.head.run(BIN / "serve", "deploy", file.name)


def application(cluster):
    return yaml.safe_load(cluster.head.run(BIN / "serve", "status"))["applications"]["moeray"]


def wait_until(cluster, status):
    def has_it():
        found = application(cluster)
        assert found["status"] in (status, "DEPLOYING", "NOT_STARTED", "RUNNING"), found
        return found["status"] == status and found

    return wait_for(has_it, 600)


def serve_deploy(model):
    with Cluster(workers=2, dashboard=True) as cluster:
        head = {"node:__internal_head__": 0.001}
        args = {"device": "cpu", "router_resources": head, "num_routers": 2, "drain_seconds": 5, **LONG_CONTEXT_ARGS}
        proxy = {"http_options": {"host": cluster.head.address, "port": 8000}}
        proxied = SimpleNamespace(url=f"http://{cluster.head.address}:8000", model="tiny")
        deploy(cluster, args | {"models": [{"model": model, "served_model_name": "tiny", "num_engines": 2}]}, **proxy)
        wait_until(cluster, "RUNNING")
        expected = complete(proxied.url, "tiny")["choices"]
        assert health(proxied) == 200
        logs = cluster.head.folder.glob("session_2*/logs/worker-*.err")
        assert any(re.search(r"Engine \d of tiny is ready", log.read_text()) for log in logs)
        print("It answers through the proxy", flush=True)

        with stream(proxied, max_tokens=2000) as events:
            [supervisor] = cluster.processes("ray::Supervisor")
            supervisor.kill()
            assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
        print("A stream outlives the supervisor", flush=True)

        # Both cores are taken, so the new engines can start only if the old ones go first.
        old = wait_for(lambda: len(ranks := cluster.processes(RANK)) == 2 and ranks, 300)
        models = [{"model": model, "served_model_name": name} for name in ("one", "two")]
        deploy(cluster, args | {"models": models, "port": 8001}, **proxy)
        direct = SimpleNamespace(url=f"http://{cluster.head.address}:8001", model="one")
        wait_for(lambda: health(direct) == 503, 300)
        assert httpx.get(f"{direct.url}/live", trust_env=False).status_code == 200
        wait_until(cluster, "RUNNING")
        assert [complete(direct.url, name)["choices"] for name in ("one", "two")] == [expected] * 2
        assert not any(rank.is_running() for rank in old)
        print("New arguments replace the engines", flush=True)

        with endless_stream(direct) as events:
            deploy(cluster, args | {"models": [{"model": f"{model}/nothing"}], "port": 8001}, **proxy)
            assert "--drain-seconds" in list(events)[-1]["error"]["message"]
        assert "is not a folder" in json.dumps(wait_until(cluster, "DEPLOY_FAILED"))
        print("A model that cannot load fails the application", flush=True)

        cluster.head.run(BIN / "serve", "shutdown", "--yes")
        wait_for(lambda: not cluster.processes(RANK) + cluster.processes("ray::Supervisor"))


def drain_a_node(model):
    with Cluster(workers=1) as cluster:
        [node] = cluster.workers
        drain = (*MOERAY, "drain", "--ray-address", cluster.address)
        assert "serves no model" in node.run(*drain)
        server = cluster.serve(model, "--num-engines", 2, *LONG_CONTEXT)
        server.wait_for_output(r"Waiting for 1 x 1 CPU: 0 of the cluster's 1 are free \(\d+ s\)")
        cluster.add()
        with server:
            with endless_stream(server), endless_stream(server):  # one on each engine
                assert "time is up" in node.run(*drain, "--seconds", 2)
            with endless_stream(server), endless_stream(server):  # both on the other node now
                assert "Drained" in node.run(*drain, "--seconds", 60)
                assert health(server) == 200
            assert "Drained" in cluster.head.run(*drain, "--all")
            assert health(server) == 503


def experts_span_nodes(model):
    def replies(server):
        prompts = [list(range(3, 3 + length)) for length in (1, 7, 70, 130)]
        choices = complete(server.url, model, prompt=prompts, max_tokens=24, logprobs=0, return_token_ids=True)[
            "choices"
        ]
        return [c["token_ids"] for c in choices], [p for c in choices for p in c["logprobs"]["token_logprobs"]]

    with Cluster(workers=1) as cluster:
        cluster.add(cores=2)
        cluster.add(cores=2)
        with cluster.serve(model, "--dtype", "float32") as alone:
            tokens, logprobs = replies(alone)
        layout = ("--data-parallel-size", 2, "--tensor-parallel-size", 2, "--enable-expert-parallel")
        with cluster.serve(model, "--dtype", "float32", *layout) as server:
            assert [len(node.processes(RANK)) for node in cluster.workers] == [0, 2, 2]  # no group is split
            assert replies(server) == (tokens, pytest.approx(logprobs, abs=1e-4))


def lose_nodes(model):
    """A link that stays cut, until Ray gives the node up. Then the head."""
    with Cluster(workers=2) as cluster:
        layout = ("--data-parallel-size", 2, "--enable-expert-parallel", "--watchdog-seconds", 10, *LONG_CONTEXT)
        with cluster.serve(model, *layout) as server:
            with stream(server, max_tokens=500) as events:
                began = time.monotonic()
                cluster.workers[0].link(up=False)
                server.wait_for_output("Engine 0: Waiting for 2 x 1 CPU: 1 of the cluster's 1 are free")
                print(f"The node was given up after {time.monotonic() - began:.0f} s", flush=True)
                assert health(server) == 503
                cluster.add()
                assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
            wait_for(lambda: not cluster.workers[0].processes(RANK), 300)
            with endless_stream(server):
                began = time.monotonic()
                cluster.head.kill()
                wait_for(lambda: not cluster.processes(RANK) + cluster.processes("ray::SchedulerActor"), 300)
                print(f"The ranks ended {time.monotonic() - began:.0f} s after the head", flush=True)
                wait_for(lambda: not cluster.processes("raylet/raylet"), 300)
                print(f"The other nodes ended after {time.monotonic() - began:.0f} s", flush=True)


@pytest.mark.parametrize("engines", [1, 2])
def test_every_kind_of_fault(engines):
    run("benchmarks.faults", "--faults", 5, "--engines", engines)


@pytest.mark.parametrize("scenario", [experts_span_nodes, serve_deploy, drain_a_node, lose_nodes])
def test_on_nodes(scenario, tiny_moe):
    run("tests.system.test_nodes", scenario.__name__, tiny_moe)


def run(*arguments):
    if not can_isolate():
        pytest.skip("needs iproute2 and the right to make namespaces")
    subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=Path(__file__).parents[2], check=True)


if __name__ == "__main__":
    isolate()
    globals()[sys.argv[1]](sys.argv[2])
