"""A real Prometheus, with the shipped configuration and rules, watches a server with two routers on three nodes.

Each test runs a function of this file as a program, in namespaces of its own.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from moeray.cluster.totals import ROUTER_SECONDS
from tests.nodes import BIN, Cluster, can_isolate, isolate
from tests.servers import wait_for
from tests.serving.collector import collector

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/monitoring"
VARIABLES = {"$job": "moeray", "$model": "m", "$__rate_interval": "5m", "$__range": "1h"}
DRAFTER = {"method": "ngram"}  # or the panels of drafts have no data


@contextlib.contextmanager
def prometheus(head):
    """Yields a function from a query to its values. Only Ray's folder and the intervals differ from the file's."""
    address = f"{head.address}:9090"

    def query(expression):
        with contextlib.suppress(httpx.ConnectError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
            assert reply.status_code in (200, 503), reply.text
            return [float(each["value"][1]) for each in reply.json()["data"]["result"]] if reply.is_success else []

    with tempfile.TemporaryDirectory() as folder:
        text = (FOLDER / "prometheus.yaml").read_text().replace("/tmp/ray", str(head.folder.parent / "ray"))
        Path(folder, "prometheus.yaml").write_text(text.replace("15s", "3s"))
        shutil.copy(FOLDER / "rules.yaml", folder)
        flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}", "--log.level=warn"]
        with subprocess.Popen([*head.prefix, "prometheus", *flags, f"--web.listen-address={address}"]) as process:
            try:
                yield query
            finally:
                process.terminate()


class Load:
    """Clients that count what they get. Each request has a connection of its own, so both routers get some."""

    def __init__(self, url):
        self.url = url
        self.counted, self.ids = Counter(), set()

    def run(self, requests, tokens=24):
        with ThreadPoolExecutor(8) as pool:
            for id, counts in pool.map(lambda number: self.ask(number, tokens), range(requests)):
                self.counted.update(counts)
                self.ids.add(id)

    def ask(self, number, tokens):
        body = {"prompt": [7] * 64 + [8 + number] * number, "max_tokens": tokens, "ignore_eos": True, "seed": number}
        body |= [{}, {"n": 2}, {"stream": True, "stream_options": {"include_usage": True}}, {"n": 0}][number % 4]
        if number % 8 == 0:
            body |= {"guided_regex": f"[a-z]{{9,{99 + number}}}", "ignore_eos": False}
        reply = httpx.post(f"{self.url}/v1/completions", json=body, timeout=300, trust_env=False)
        if reply.status_code != 200:
            return reply.headers["x-request-id"], {f'moeray:request_errors_total{{kind="{reply.status_code}"}}': 1}
        usage = (json.loads(reply.text.split("data: ")[-2]) if body.get("stream") else reply.json())["usage"]
        return reply.headers["x-request-id"], {
            "vllm:prompt_tokens_total": usage["prompt_tokens"],
            "vllm:generation_tokens_total": usage["completion_tokens"],
            "vllm:request_generation_tokens_sum": usage["completion_tokens"],
            "vllm:request_success_total": body.get("n", 1),
            "vllm:time_to_first_token_seconds_count": 1,
            "vllm:e2e_request_latency_seconds_count": 1,
        }


def counters_agree(query, load):
    """By a plain sum, which would show anything that is counted twice."""

    def seen():
        return {name: sum(query(name)) for name in load.counted}

    with contextlib.suppress(AssertionError):
        wait_for(lambda: seen() == load.counted)
    assert seen() == load.counted, (seen(), load.counted)
    print("Prometheus and the clients agree:", dict(load.counted), flush=True)


def counters_outlive_a_router_and_a_rank(cluster, query, load):
    cluster.processes("ray::ServeReplica")[0].kill()
    forgotten_at = time.time() + ROUTER_SECONDS
    wait_for(lambda: query(f"moeray:routers and timestamp(moeray:routers) > {forgotten_at}") == [2], 600)
    load.run(32)
    counters_agree(query, load)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(load.run, 8, tokens=500)
        wait_for(lambda: query("vllm:num_requests_running > 0"))
        cluster.processes("ray::WorkerActor")[0].kill()
        running.result()
    counters_agree(query, load)
    wait_for(lambda: query("moeray:recoveries_total") == [1])
    for name in ("vllm:generation_tokens", "vllm:prefix_cache_hits", "moeray:expert_tokens", "moeray:steps"):
        assert query(f"sum(resets({name}_total[1h]))") == [0], name


def every_panel_and_rule_has_data(query):
    dashboard = json.loads((FOLDER / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    for name, value in VARIABLES.items():
        queries = [each.replace(name, value) for each in queries]
    groups = yaml.safe_load((FOLDER / "rules.yaml").read_text())["groups"]
    rules = [rule["record"] for group in groups for rule in group["rules"] if "record" in rule]
    empty = [each for each in queries + rules if not query(f"({each}) >= 0")]  # which NaN is not
    assert not empty, empty
    print(f"{len(queries)} queries of the dashboard and {len(rules)} recording rules have data", flush=True)


def routers_on_one_port(model):
    """As `ray up` has it. The ranks, on two nodes, hold whole experts."""
    flags = ["--port", 8000, "--num-routers", 2, "--served-model-name", "m", "--log-format", "json"]
    flags += ["--data-parallel-size", 2, "--enable-expert-parallel", "--speculative-config", json.dumps(DRAFTER)]
    with (
        Cluster(workers=2, dashboard=True) as cluster,
        collector("http", "192.0.2.1") as (endpoint, spans),
        cluster.serve(model, *flags, "--otlp-traces-endpoint", endpoint) as server,
        prometheus(cluster.head) as query,
    ):
        wait_for(lambda: query("moeray:routers") == [2])
        load = Load(f"http://{cluster.head.address}:8000")
        load.run(64)
        counters_agree(query, load)

        def lines():
            return [json.loads(line) for line in server.output.split("\n")[:-1]]

        wait_for(lambda: {line.get("request_id") for line in lines()} >= load.ids and len(spans) == len(load.ids))
        assert len({line["source"] for line in lines() if "request_id" in line}) == 2

        counters_outlive_a_router_and_a_rank(cluster, query, load)
        every_panel_and_rule_has_data(query)
        assert query('count(count by (instance) (ray_node_cpu_count{job="ray"}))') == [3]
        assert server.stop() == 0 and lines()


def routers_behind_proxies(model):
    """Several of Prometheus's targets answer, and each knows all the figures."""
    served = {"model": model, "served_model_name": "m", "num_engines": 2, "speculative_config": DRAFTER}
    args = {"device": "cpu", "num_routers": 2, "models": [served]}
    with Cluster(workers=2, dashboard=True) as cluster, prometheus(cluster.head) as query:
        config = cluster.head.folder / "serve.yaml"
        application = {"name": "moeray", "import_path": "moeray:build_app", "args": args}
        config.write_text(yaml.safe_dump({"http_options": {"host": "0.0.0.0"}, "applications": [application]}))
        cluster.head.run(BIN / "serve", "deploy", config)
        wait_for(lambda: query("sum(moeray:engine_ready)") == [2], 600)
        wait_for(lambda: sum(query('up{job="moeray"}')) > 1 and query("moeray:routers") == [2], 600)
        load = Load(f"http://{cluster.head.address}:8000")
        load.run(64)
        counters_agree(query, load)
        assert len(query('scrape_samples_scraped{job="moeray"} > 0')) == 1

        counters_outlive_a_router_and_a_rank(cluster, query, load)
        every_panel_and_rule_has_data(query)

        [supervisor] = cluster.processes("ray::Supervisor")
        supervisor.kill()
        wait_for(lambda: query("vllm:generation_tokens_total") == [0] and query("moeray:routers") == [2], 600)
        load.counted.clear()
        load.run(16)
        counters_agree(query, load)


@pytest.mark.parametrize("scenario", [routers_on_one_port, routers_behind_proxies])
def test_prometheus_counts_what_the_clients_counted_and_fills_every_panel(scenario, tiny_moe):
    if not (can_isolate() and shutil.which("prometheus")):
        pytest.skip("needs iproute2, the right to make namespaces, and prometheus (scripts/install-tools)")
    subprocess.run(
        [sys.executable, "-m", "tests.deploy.test_prometheus", scenario.__name__, tiny_moe], cwd=ROOT, check=True
    )


if __name__ == "__main__":
    isolate()
    os.environ["RAY_AUTH_SKIP_METRICS"] = "1"
    globals()[sys.argv[1]](sys.argv[2])
